"""Views in, scores out: which detector reads which features, and how their scores are fused."""
