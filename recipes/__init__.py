"""Experiments: recipes, workloads, the runner and its analysis."""
