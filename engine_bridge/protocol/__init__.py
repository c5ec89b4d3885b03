"""What the engine and its clients agree on: policy, options, events, status and errors."""
