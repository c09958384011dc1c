# Overlay: cross-entropy plus the margin-based contrastive loss.
model:
  init_args:
    loss:
      class_path: lightning_ood.losses.Margin
      init_args: {weight: 2.0}
