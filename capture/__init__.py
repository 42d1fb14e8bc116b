"""PyTorch in, graph out. This layer alone knows ATen, type promotion and aliasing.

The modules here record tensor ops. `rules` translates them, `tracking` follows the Python objects
around them, and `replay` applies a finished graph's effects to those objects on every call.
"""
