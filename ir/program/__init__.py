"""A graph with all that a call of it needs: its signature, its guards and its effects."""
