# The open intent protocol with a small encoder: lightning sweep open-intent. data.sample_seed draws the known classes.
seed_everything: 0
model:
  class_path: lightning_ood.modules.Classifier
  init_args:
    backbone: sentence-transformers/all-MiniLM-L6-v2
    lr: 1.0e-4
    max_length: 64
    loss: prototype
    select_by: loss
data:
  class_path: lightning_ood.data.BenchmarkData
  init_args:
    benchmark: open_banking77_50
    batch_size: 16
ood:
  detectors:
    - {name: gen_and_nn, fuse: [gen, nn_pre+last_avg]}  # The fine-tuned model's doubt, and the pre-trained distance.
    - auto
    - msp
    - gen
    - nnguide
    - adb
    - knn_ft
    - lof
  track_size: 0
probe:
  size: 0
guard:
  detector: null
trainer:
  max_epochs: 3
  gradient_clip_val: 1.0
