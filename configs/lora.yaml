# Overlay: train low-rank adapters and the head alone. It needs peft.
model:
  init_args:
    lora: {rank: 8, alpha: 16}
    lr: 5.0e-4
