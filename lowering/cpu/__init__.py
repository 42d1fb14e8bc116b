"""Generates vector code for the host's processor, as LLVM IR, from a plan of fused kernels."""
