"""Where a run's metrics, tables and pictures go: `metrics.csv` and wandb."""
