from secondsite.sites.records.visit_grid import NO_PHOTOGRAPH as NO_PHOTOGRAPH  # MOVED
