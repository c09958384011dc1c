# The GAPX paper's bag-of-words baseline. For another source, add --data.benchmark or --data.train.
seed_everything: 0
model:
  class_path: lightning_ood.modules.BagOfWords
  init_args:
    lr: 1.0e-3
    width: 100
data:
  benchmark: qqp
  batch_size: 32
trainer:
  max_epochs: null  # 5, or 10 on PIT
  log_every_n_steps: 10
