"""stepdeck's own engine as processes: the API server, the engine cores and the runtime."""
