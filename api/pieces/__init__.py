"""The second level: the user's Python runs, and its modules and optimizers run compiled."""
