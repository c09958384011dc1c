# Your own data: lightning fit --config custom --data.train FILE
seed_everything: 0
model:
  class_path: lightning_ood.modules.Classifier
  init_args:
    # It knows English. For other languages: sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2
    backbone: sentence-transformers/all-MiniLM-L6-v2
    lr: null  # by the encoder's width
    max_length: 512
    select_by: loss
data:
  class_path: lightning_ood.data.CustomData
  init_args:
    batch_size: 16
ood:
  detectors: [auto, msp, energy, md_pre, md_ft, gnome]
probe:
  source: derived
guard:
  detector: auto
trainer:
  max_epochs: null  # about 300 steps, in 4 to 30 epochs
  gradient_clip_val: 1.0
  log_every_n_steps: 10
