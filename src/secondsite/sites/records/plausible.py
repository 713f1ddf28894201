from secondsite.sites.records.units import possible_range as possible_range  # MOVED
