# Overlay: cross-entropy plus the supervised contrastive loss.
model:
  init_args:
    loss: scl
