"""A committee of boosted trees, in which each site grows its own."""
