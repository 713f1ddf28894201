from secondsite.learners.twin.paths import inferred_draws as inferred_draws  # MOVED
from secondsite.learners.twin.paths import teacher_forced as teacher_forced  # MOVED
