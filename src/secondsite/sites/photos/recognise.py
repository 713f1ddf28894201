from secondsite.sites.photos.description import description_of as description_of  # MOVED
