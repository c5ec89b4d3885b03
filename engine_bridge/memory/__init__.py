"""The KV pool: cache groups, blocks, the prefix cache and sizing."""
