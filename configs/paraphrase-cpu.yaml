# Overlay: a reduced run on sentence pairs, for machines without a GPU. There, `--config cpu` names it.
data:
  caps: {train: 4000, validation: 500, targets: 500}
track:
  size: 50
trainer:
  max_epochs: 1
