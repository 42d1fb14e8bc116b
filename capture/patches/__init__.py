"""Everything that capture replaces in torch, Python and NumPy. Start with `table.py`."""
