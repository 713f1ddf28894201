from secondsite.sites.settings import StrictSettings as StrictSettings  # MOVED
