from secondsite.sites.photos.labels import is_cut_off as is_cut_off  # MOVED
