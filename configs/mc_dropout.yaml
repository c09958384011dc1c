# Overlay: MC dropout with 2 and 5 passes, beside the detectors of a benchmark's config.
ood:
  detectors: [msp, energy, md_pre, md_ft, gnome, mc_dropout+passes2, mc_dropout+passes5]
