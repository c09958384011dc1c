# Overlay: fine-tune GPT-2 on the benchmark's texts, for the perplexity detector.
model:
  class_path: lightning_ood.modules.LanguageModel
  init_args:
    backbone: openai-community/gpt2
    lr: 5.0e-5
    max_length: 1024
data:
  init_args:
    batch_size: 8
ood:
  detectors: [ppl]
trainer:
  max_epochs: 1
