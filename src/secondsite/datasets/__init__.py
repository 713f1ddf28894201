"""Provide example data: simulated stays, drawn fundus photographs and a public data set."""
