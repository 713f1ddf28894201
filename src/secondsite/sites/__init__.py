"""Read users' files into sites of stays, photographs or features, and read their predictions."""
