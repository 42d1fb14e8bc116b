"""The devices `wgpu`, `webgpu`, `vulkan` and `metal`: WGSL kernels, run by the `wgpu` package.

`gpu` opens an adapter, and `memory` lays tensors out in its buffers. An `executable` runs in a
`frame`, on the user's own tensors (`live`) or on those that a loaded program keeps in a `store`.
"""
