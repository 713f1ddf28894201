from secondsite.metrics.sample import Outcome as Outcome  # MOVED
from secondsite.metrics.sample import Task as Task  # MOVED
