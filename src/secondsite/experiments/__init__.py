"""`study`: variants × seeds × orders of sites, compared in pairs."""
