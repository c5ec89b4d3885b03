"""Structured output: constraints on a reply, and the token masks that enforce them."""
