"""Whole runs: starting one, adding to a finished one, combining several."""
