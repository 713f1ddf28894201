from secondsite.sites.selection import NOT_NAMED as NOT_NAMED  # MOVED
from secondsite.sites.selection import PART_MARK as PART_MARK  # MOVED
from secondsite.sites.selection import place_name as place_name  # MOVED
from secondsite.sites.selection import split_site_path as split_site_path  # MOVED
