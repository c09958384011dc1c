"""Grids of runs: what is to do, and doing it here or on a cluster."""
