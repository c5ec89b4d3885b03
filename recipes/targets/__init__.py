"""Targets: what plays a workload, over HTTP or in virtual time."""
