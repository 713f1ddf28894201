from secondsite.tables.labels import checked_follow_up as checked_follow_up  # MOVED
from secondsite.tables.labels import codes_of_follow_up as codes_of_follow_up  # MOVED
from secondsite.tables.labels import endings as endings  # MOVED
from secondsite.tables.labels import require_followed as require_followed  # MOVED
