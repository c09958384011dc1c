# The reduced CPU suite, on the development benchmarks. They hold no test text of any other benchmark.
run_dir: runs/cpu-dev
configs: [small]
seeds: [0]
overlays: [[], distilroberta]
set:
  report.enabled: false  # The sweep writes one report on all runs.
  data.benchmark: [cpu_sst2_dev, cpu_clinc_dev, cpu_rostd_dev, cpu_news_dev, cpu_clinc_half_dev]
