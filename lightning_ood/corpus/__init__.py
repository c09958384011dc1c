"""Texts, labels and splits, whether from a benchmark or from a user. Nothing here needs torch."""
