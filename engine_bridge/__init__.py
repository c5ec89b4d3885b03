"""The engine and its wire."""
