# GNOME, Table 6: ways to fuse the two distances.
run_dir: runs/gnome
seeds: [0, 1, 2, 3, 4]
set: {guard.detector: null}
configs: [sst2, imdb, twitter, jigsaw, agnews, news_category, rostd, clinc, cross_task_sst2, cross_task_20ng]
overlays: [all_detectors]
