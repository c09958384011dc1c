# Overlay: RoBERTa-large on four GPUs, which share the global batch of 16.
model:
  init_args:
    backbone: FacebookAI/roberta-large
trainer:
  accelerator: gpu
  devices: 4
  strategy: ddp
