"""Read hospital stays from tables of any layout, and put them on a regular grid of time steps."""
