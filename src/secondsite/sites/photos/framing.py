from secondsite.sites.photos.decoding import DARK as DARK  # MOVED
from secondsite.sites.photos.decoding import Crop as Crop  # MOVED
from secondsite.sites.photos.decoding import Framing as Framing  # MOVED
