"""Real workloads: traces of arrival times and lengths, and files of prompt text."""
