# GAPX (Zhou et al., 2022), trained on QQP and tested on QQP, PAWS, PIT and WMT17: lightning paraphrase fit --config qqp
seed_everything: 0
generator:
  backbone: facebook/bart-base
  lr: 2.0e-5
  max_length: 40
classifier:
  backbone: FacebookAI/roberta-base
  lr: 2.0e-5
  max_length: 80
data:
  benchmark: qqp
  batch_size: 32
trainer:
  max_epochs: 5
  log_every_n_steps: 10
