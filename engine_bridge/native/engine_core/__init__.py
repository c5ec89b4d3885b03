"""An engine core: the process that runs one replica's steps, and its link to the API server."""
