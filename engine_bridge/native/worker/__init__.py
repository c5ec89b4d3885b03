"""A worker: the process in which one replica steps, and its wire to the edge."""
