"""stepdeck's own engine as processes: the HTTP edge, the workers and the model runtime."""
