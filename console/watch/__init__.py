"""What the console knows of an engine: one reducer over its events, with no I/O."""
