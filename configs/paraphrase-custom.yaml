# GAPX on your own pairs: lightning paraphrase fit --config custom --data.train FILE
seed_everything: 0
generator:
  backbone: facebook/bart-base
  lr: 2.0e-5
  max_length: 64
classifier:
  backbone: FacebookAI/roberta-base
  lr: 2.0e-5
  max_length: 128
data:
  batch_size: 32
trainer:
  max_epochs: 5
  log_every_n_steps: 10
