"""What is looked for in and between sites: shift, leaks and shared patients."""
