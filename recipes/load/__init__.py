"""The load: the recipe format, the files that it reads, and what is sent when and where."""
