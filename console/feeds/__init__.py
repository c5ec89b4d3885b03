"""Where the events come from: a running server or a stored run."""
