"""The `xla` and `tpu` back ends. `cpu` gives XLA the graphs that it has no kernels for."""
