from secondsite.sites.photos.files import UnusableImages as UnusableImages  # MOVED
