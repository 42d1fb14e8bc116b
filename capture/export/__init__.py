"""Cuts a captured graph loose from the Python objects that it reached, so that it can be saved."""
