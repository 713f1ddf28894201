from secondsite.metrics.site import Subgroup as Subgroup  # MOVED
from secondsite.metrics.site import patients_with_event as patients_with_event  # MOVED
from secondsite.metrics.site import subgroups as subgroups  # MOVED
