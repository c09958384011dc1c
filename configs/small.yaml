# One run of the CPU suite (lightning sweep cpu), reduced: a small encoder, two epochs and 128 tokens.
seed_everything: 0
model:
  class_path: lightning_ood.modules.Classifier
  init_args:
    backbone: sentence-transformers/all-MiniLM-L6-v2
    lr: 1.0e-4
    max_length: 128
    select_by: loss
data:
  class_path: lightning_ood.data.BenchmarkData
  init_args:
    benchmark: cpu_sst2_dev
    batch_size: 16
ood:
  detectors: [length, msp, md_pre, md_ft, knn_ft, gnome, auto]
  track_size: 0
probe:
  size: 0
guard:
  detector: null
trainer:
  max_epochs: 2
  gradient_clip_val: 1.0
