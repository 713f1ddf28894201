"""Data to try things on: simulated stays, drawn fundi, and the download of a public set."""
