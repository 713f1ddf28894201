from secondsite.learners.twin.paths import shared_draws as shared_draws  # MOVED
