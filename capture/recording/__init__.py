"""The graph being built: its checks, the values that the host knows, and its random streams."""
