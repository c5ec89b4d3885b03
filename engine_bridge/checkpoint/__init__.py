"""Finding a model's files and reading its shape, without torch."""
