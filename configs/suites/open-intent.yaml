# The open intent protocol: a quarter, half and three quarters of the classes known, with ten draws of them.
configs: [open_intent]
seeds: [0]
set:
  report.enabled: false  # The sweep writes one report on all runs.
  data.benchmark: [open_banking77_25, open_banking77_50, open_banking77_75, open_clinc_25, open_clinc_50, open_clinc_75]
  data.sample_seed: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
