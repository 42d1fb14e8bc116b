"""The `cpu` back end: our own kernels, compiled by LLVM and run on the caller's memory."""
