# Overlay: RecAdam, with the settings of the GNOME authors' code.
model:
  init_args:
    recadam:
      steepness: 0.2
      midpoint: 1000
      strength: 5000
