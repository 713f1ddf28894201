"""Greedy feature pruning, its baselines, and separability. No torch."""
