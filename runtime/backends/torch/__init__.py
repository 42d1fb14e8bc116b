"""The IR on PyTorch's own kernels: the `tch` back end, and single ops for the others."""
