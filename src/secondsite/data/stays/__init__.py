"""Sites of hospital stays: from the tables of any layout to a regular grid of time steps."""
