"""Targets: what sends a workload's requests, over HTTP or in virtual time."""
