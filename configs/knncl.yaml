# Overlay: the KNN-contrastive loss (Zhou et al., 2022), whose paper detects with `lof`.
model:
  init_args:
    loss: knncl
