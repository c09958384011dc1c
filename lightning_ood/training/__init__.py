"""One call of `Trainer.fit` in a run directory: its settings, its recipe and its devices."""
