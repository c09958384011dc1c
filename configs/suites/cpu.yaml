# The reduced CPU suite, on the benchmarks that judge a detector. Choose one on cpu-dev, and never on these.
run_dir: runs/cpu
configs: [small]
set:
  report.enabled: false  # The sweep writes one report on all runs.
  data.benchmark: [cpu_sst2, cpu_jigsaw, cpu_clinc, cpu_rostd, cpu_news, cpu_clinc_half, cpu_20ng]
runs:
  - {seeds: [0, 1, 2]}
  - {seeds: [0], overlays: [distilroberta]}
