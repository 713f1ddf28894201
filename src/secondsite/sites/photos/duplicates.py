from secondsite.sites.photos.photos import copy_groups_of as copy_groups_of  # MOVED
