"""The edge's side of the workers: starting them, dispatching requests and switching policy."""
