# GNOME, Table 5: other tasks as OOD data.
run_dir: runs/gnome
seeds: [0, 1, 2, 3, 4]
set: {guard.detector: null}
configs: [cross_task_sst2, cross_task_20ng]
overlays: [all_detectors, scl, margin]
