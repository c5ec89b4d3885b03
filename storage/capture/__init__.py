"""Recording a running server, and pruning what was recorded."""
