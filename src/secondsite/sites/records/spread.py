from secondsite.sites.records.units import centre_and_spread as centre_and_spread  # MOVED
from secondsite.sites.records.units import usual_gap as usual_gap  # MOVED
