from secondsite.federation.coordinator import ROUNDS as ROUNDS  # MOVED
from secondsite.federation.coordinator import Job as Job  # MOVED
from secondsite.federation.coordinator import Strategy as Strategy  # MOVED
