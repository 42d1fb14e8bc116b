"""`shard=`: one program over all of JAX's devices, split by XLA's partitioner.

The graph is always that of the one-device run on the global batch. Where its inputs lie changes
only the speed, and XLA writes the collectives.
"""
