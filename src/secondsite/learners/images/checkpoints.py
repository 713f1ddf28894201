from secondsite.learners.images.sources import read_checkpoint as read_checkpoint  # MOVED
