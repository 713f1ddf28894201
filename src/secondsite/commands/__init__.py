"""One plain function for each command: the Python API."""
