"""Read and check what a user gives a twin: origins, plans, limits and live rows."""
