"""The real scheduler and allocator under a cost model."""
