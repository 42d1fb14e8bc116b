"""The `cuda`, `rocm` and `triton:interpret` back ends."""
