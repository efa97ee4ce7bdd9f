"""The recipe: its schema, and reading it from a file."""
