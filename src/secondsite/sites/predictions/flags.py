from secondsite.sites.predictions.table import BLURRED as BLURRED  # MOVED
from secondsite.sites.predictions.table import DARK as DARK  # MOVED
from secondsite.sites.predictions.table import FLAG_COLUMN as FLAG_COLUMN  # MOVED
from secondsite.sites.predictions.table import FLAG_NAMES as FLAG_NAMES  # MOVED
from secondsite.sites.predictions.table import UNFAMILIAR as UNFAMILIAR  # MOVED
from secondsite.sites.predictions.table import note_flags as note_flags  # MOVED
