"""Renders the kernels of `lowering/fusion` as WGSL, the shading language of WebGPU."""
