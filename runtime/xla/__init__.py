"""The XLA back ends: `cpu`, `xla` and `tpu`."""
