"""The attention kernels, forward and backward."""
