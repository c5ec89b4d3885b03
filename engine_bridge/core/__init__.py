"""The step: its plan, its executor and the engine that drives them."""
