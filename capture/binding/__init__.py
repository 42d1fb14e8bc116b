"""Calls a captured graph: checks its assumptions, gathers its inputs, applies its effects."""
