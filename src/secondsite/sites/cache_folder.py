from secondsite.sites.cache import cache_folder as cache_folder  # MOVED
from secondsite.sites.cache import tidy_cache as tidy_cache  # MOVED
