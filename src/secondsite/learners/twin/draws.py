from secondsite.learners.twin.rollout import PathNoise as PathNoise  # MOVED
from secondsite.learners.twin.rollout import shared_draws as shared_draws  # MOVED
