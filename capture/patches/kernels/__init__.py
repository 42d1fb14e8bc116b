"""The handlers that replace an ATen op above autograd. `../table.py` lists them."""
