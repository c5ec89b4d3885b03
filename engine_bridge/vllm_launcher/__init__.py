"""Starts a stock vLLM with the plug-in, from stepdeck's own environment."""
