from secondsite.tables.names import places_in as places_in  # MOVED
