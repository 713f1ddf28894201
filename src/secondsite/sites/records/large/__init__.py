"""Read tables that are too large for memory in shards, and keep them in a memory-mapped cache."""
