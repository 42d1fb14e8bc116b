"""Saved programs: the `.wstep` file, and what runs one without PyTorch."""
