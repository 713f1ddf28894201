"""Tables too large for memory: read in shards, and kept in a memory-mapped cache."""
