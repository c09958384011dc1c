# A small encoder on the model-written sample that ships in the package. It shows how things work, not how well.
seed_everything: 0
model:
  class_path: lightning_ood.modules.Classifier
  init_args:
    backbone: sentence-transformers/all-MiniLM-L6-v2
    lr: 1.0e-4
    max_length: 128
    loss: ce
    select_by: accuracy
data:
  class_path: lightning_ood.data.BenchmarkData
  init_args:
    benchmark: quickstart
    batch_size: 16
ood:
  detectors: [msp, energy, md_pre, md_ft, gnome]
probe:
  source: derived
trainer:
  max_epochs: 4
  gradient_clip_val: 1.0
  log_every_n_steps: 10
