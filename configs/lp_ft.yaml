# Overlay: train the head on the frozen encoder, then fine-tune everything.
model:
  init_args:
    head_epochs: 20
