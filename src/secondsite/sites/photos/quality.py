from secondsite.sites.photos.scanning import brightness as brightness  # MOVED
from secondsite.sites.photos.scanning import sharpness as sharpness  # MOVED
