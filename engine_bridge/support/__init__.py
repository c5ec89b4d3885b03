"""Plumbing that every package shares: files, times, formatting and child processes."""
