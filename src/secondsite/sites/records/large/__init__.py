from secondsite.sites.records import shards as shards  # MOVED
