# GAPX's classifier. For another source, add --data.benchmark or --data.train.
seed_everything: 0
model:
  class_path: lightning_ood.modules.PairClassifier
  init_args:
    backbone: FacebookAI/roberta-base
    lr: 2.0e-5
    max_length: 80
data:
  benchmark: qqp
  batch_size: 32
trainer:
  max_epochs: null  # 5, or 10 on PIT
  log_every_n_steps: 10
