# Overlay: cross-entropy plus the margin-based contrastive loss.
model:
  init_args:
    loss: margin
