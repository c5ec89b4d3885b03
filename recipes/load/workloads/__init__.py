"""Workloads: state machines that say what to send and when, with no I/O."""
