# Overlay: DistilRoBERTa, at a rate for short runs.
model:
  init_args:
    backbone: distilbert/distilroberta-base
    lr: 5.0e-5
