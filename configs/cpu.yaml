# Overlay: a reduced run for machines without a GPU.
data:
  init_args:
    caps: {train: 8000, validation: 1000, test: 2000, ood: 500}
trainer:
  max_epochs: 1
