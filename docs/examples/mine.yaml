model:
  init_args:
    loss:
      class_path: my_ood.Smoothed
      init_args: {smoothing: 0.05}
data:
  init_args:
    benchmark:
      class_path: my_ood.HiddenIntents
      init_args: {known: 6}
ood:
  detectors:
    - gnome
    - {name: cosine, class_path: my_ood.Cosine, view: ft.last_avg}
    - {name: cosine_and_md, fuse: [cosine, md_pre], weights: [2, 1]}
