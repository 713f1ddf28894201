from secondsite.learners.twin.paths import CPU_PATHS as CPU_PATHS  # MOVED
from secondsite.learners.twin.paths import ObservedFuture as ObservedFuture  # MOVED
from secondsite.learners.twin.paths import Origins as Origins  # MOVED
from secondsite.learners.twin.paths import each_chunk as each_chunk  # MOVED
from secondsite.learners.twin.paths import observed_future as observed_future  # MOVED
from secondsite.learners.twin.paths import sampled_origins as sampled_origins  # MOVED
