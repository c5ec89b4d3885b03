"""The KV pool: its blocks, the prefix cache and the allocator."""
