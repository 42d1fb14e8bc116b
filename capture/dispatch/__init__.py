"""Intercepts each ATen call below autograd, and records it."""
