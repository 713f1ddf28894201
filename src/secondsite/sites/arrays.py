from secondsite.sites.features import Arrays as Arrays  # MOVED
from secondsite.sites.features import open_arrays as open_arrays  # MOVED
