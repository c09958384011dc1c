# Your own data: lightning fit --config custom --data.train FILE
seed_everything: 0
model:
  class_path: lightning_ood.modules.Classifier
  init_args:
    # It knows English. `accurate` and `multilingual` name two others.
    backbone: sentence-transformers/all-MiniLM-L6-v2
    lr: null  # by the encoder's width
    max_length: 512
    freeze_encoder: null  # the data decides
    loss: null  # as suits the guard
    select_by: loss
data:
  class_path: lightning_ood.data.CustomData
  init_args:
    batch_size: 16
    ignore_row_order: true
ood:
  detectors: [auto, msp, energy, md_pre, md_ft, gnome]
probe:
  source: derived
guard:
  detector: auto
  reject_style: false
trainer:
  max_epochs: null  # by the number of rows
  gradient_clip_val: 1.0
  log_every_n_steps: 10
