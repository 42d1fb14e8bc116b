"""The `xla` and `tpu` back ends. `cpu` gives XLA what it has no kernels for."""
