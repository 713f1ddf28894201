"""Read a site from a hospital's several tables, which keys link to its stays."""
