"""One entry for each data set: its classes, the paper's sizes, and the layouts that it may have on disk."""
