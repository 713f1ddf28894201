from secondsite.learners.twin.layers import Care as Care  # MOVED
from secondsite.learners.twin.layers import Gaussian as Gaussian  # MOVED
from secondsite.learners.twin.layers import Values as Values  # MOVED
