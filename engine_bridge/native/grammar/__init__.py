"""Structured output: what a reply must match, and the tokens that keep it so."""
