# GAPX on the model-written sample that ships in the package. It shows how things work, not how well.
seed_everything: 0
generator:
  backbone: facebook/bart-base
  lr: 5.0e-5
  max_length: 40
classifier:
  backbone: cross-encoder/ms-marco-MiniLM-L6-v2
  lr: 1.0e-4
  max_length: 80
data:
  benchmark: questions
  batch_size: 16
track:
  size: 30
rca:
  repeats: 3
trainer:
  max_epochs: 1
  log_every_n_steps: 5
