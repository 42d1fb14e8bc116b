"""The built-in back ends. Each implements the classes of `runtime/backend.py`."""
