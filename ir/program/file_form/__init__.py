"""A program that stands by itself, and its form in a file. docs/file_format.md describes it."""
