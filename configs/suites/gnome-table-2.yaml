# GNOME, Tables 2, 4 and 13: every detector on the eight benchmarks.
run_dir: runs/gnome
seeds: [0, 1, 2, 3, 4]
set: {guard.detector: null}
configs: [sst2, imdb, twitter, jigsaw, agnews, news_category, rostd, clinc]
overlays: [all_detectors, scl, margin, gpt2]
