# The GAPX paper's BiLSTM baseline. For another source, add --data.benchmark or --data.train.
seed_everything: 0
model:
  class_path: lightning_ood.modules.BiLSTM
  init_args:
    lr: 1.0e-3
    embedding_width: 300
    width: 256
data:
  benchmark: qqp
  batch_size: 32
trainer:
  max_epochs: null  # 5, or 10 on PIT
  log_every_n_steps: 10
