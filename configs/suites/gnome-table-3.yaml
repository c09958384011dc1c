# GNOME, Table 3: regularised fine-tuning.
run_dir: runs/gnome
seeds: [0, 1, 2, 3, 4]
set: {guard.detector: null}
configs: [sst2, imdb, twitter, jigsaw, agnews, news_category, rostd, clinc]
overlays: [all_detectors, recadam, head_lr_x10, lp_ft]
