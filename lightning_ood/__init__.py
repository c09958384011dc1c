"""Train text classifiers with PyTorch Lightning and tell when not to trust them."""

__version__ = "0.1.0"
