"""Graph in, code out. Nothing in this layer launches anything."""
