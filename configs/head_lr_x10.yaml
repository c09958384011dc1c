# Overlay: the head learns ten times as fast as the encoder.
model:
  init_args:
    head_lr_scale: 10
