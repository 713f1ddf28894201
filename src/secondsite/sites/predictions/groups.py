from secondsite.sites.predictions.table import grouping as grouping  # MOVED
from secondsite.sites.predictions.table import require_few_groups as require_few_groups  # MOVED
