"""What a twin is asked: origins, plans, limits and live rows."""
