# GNOME, Table 7: MC dropout and ensembles.
run_dir: runs/gnome
seeds: [0, 1, 2, 3, 4]
set: {guard.detector: null}
configs: [sst2, imdb, twitter, jigsaw, agnews, news_category, rostd, clinc]
overlays: [mc_dropout]
ensembles: [2, 5]
