"""Sweeps: planning a grid of runs, and running it on this machine or on a SLURM cluster."""
