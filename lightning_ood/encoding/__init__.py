"""Texts in, per-text values out: tokenise, batch or pack, pool, cache."""
