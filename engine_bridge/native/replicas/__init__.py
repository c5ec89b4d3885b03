"""The API server's side of the engine cores: starting them, dispatch and policy switches."""
