"""From stored steps to a cost model, and from a cost model to a proven policy."""
