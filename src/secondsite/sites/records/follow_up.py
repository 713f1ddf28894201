from secondsite.sites.records.outcomes import event_within as event_within  # MOVED
