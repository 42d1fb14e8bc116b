"""Ops that hold graphs of their own."""
