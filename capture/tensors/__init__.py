"""Models PyTorch's mutable, aliased tensors with the IR's immutable values."""
