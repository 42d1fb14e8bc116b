"""Ties a program to the user's live objects: finds its state and arguments, and builds results."""
