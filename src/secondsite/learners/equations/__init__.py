"""Equations as models: one from a paper, or our own regression, in a TOML file."""
