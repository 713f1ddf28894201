"""Carry messages between hospitals with Flower. This package holds no learning code.

In Flower's terms, the coordinator runs a SuperLink, and each hospital runs a SuperNode that
connects to it.
"""
