from secondsite.sites.cache import blocks as blocks  # MOVED
from secondsite.sites.cache import release as release  # MOVED
from secondsite.sites.cache import stacked as stacked  # MOVED
