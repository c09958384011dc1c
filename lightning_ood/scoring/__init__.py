"""Which detector reads which features, and how scores are fused. The detectors themselves are in `detectors/`."""
