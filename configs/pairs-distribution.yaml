# GAPX's distribution model. For another source, add --data.benchmark or --data.train.
seed_everything: 0
model:
  class_path: lightning_ood.modules.Generator
  init_args:
    role: distribution
    backbone: facebook/bart-base
    lr: 2.0e-5
    max_length: 40
data:
  benchmark: qqp
  batch_size: 32
trainer:
  max_epochs: null  # 5, or 10 on PIT
  log_every_n_steps: 10
