"""Exports from the history, and imports into it."""
