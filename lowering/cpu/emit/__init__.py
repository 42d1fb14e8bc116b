"""Writes kernels as LLVM IR: the builder, loops over vectors, and the scheduler that calls them."""
