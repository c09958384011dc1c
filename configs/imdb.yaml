# IMDB against SST-2: a shift of style. The recipe of the GNOME paper (Chen et al., 2023).
seed_everything: 0
model:
  class_path: lightning_ood.modules.Classifier
  init_args:
    backbone: FacebookAI/roberta-base
    lr: 2.0e-5
    max_length: 512
    loss: ce
    select_by: accuracy
data:
  class_path: lightning_ood.data.BenchmarkData
  init_args:
    benchmark: imdb
    batch_size: 16
ood:
  detectors: [msp, energy, md_pre, md_ft, gnome]
trainer:
  max_epochs: 5
  gradient_clip_val: 1.0
