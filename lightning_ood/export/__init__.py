"""A guard as ONNX: encoders, detector and calibration in one graph."""
