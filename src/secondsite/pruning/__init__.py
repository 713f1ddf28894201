"""Greedy feature pruning, its baselines and measures of class separability, without torch."""
