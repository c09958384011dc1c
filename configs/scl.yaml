# Overlay: cross-entropy plus the supervised contrastive loss.
model:
  init_args:
    loss:
      class_path: lightning_ood.losses.SupervisedContrastive
      init_args: {weight: 2.0, temperature: 0.3}
