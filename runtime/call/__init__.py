"""One call of a program, whether its state is live objects or a file's arrays."""
