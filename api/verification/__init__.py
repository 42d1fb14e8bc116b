"""`ws.verify`: runs a step eagerly and compiled, and finds where the two part."""
