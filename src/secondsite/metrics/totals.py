from secondsite.metrics.site import APART as APART  # MOVED
from secondsite.metrics.site import added_up as added_up  # MOVED
from secondsite.metrics.site import total_counts as total_counts  # MOVED
