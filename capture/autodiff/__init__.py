"""Compiled calls under eager autograd: records their backward pass, and runs it when asked."""
