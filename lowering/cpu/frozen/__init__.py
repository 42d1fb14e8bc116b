"""Work on weights that do not change is done once, before the first call."""
