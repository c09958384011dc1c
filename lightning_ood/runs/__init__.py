"""The run directory: where its files lie, who may write them, and how they are read back."""
