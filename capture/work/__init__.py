"""Counts the FLOPs of a call that runs partly compiled and partly in eager PyTorch."""
