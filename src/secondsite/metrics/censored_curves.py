from secondsite.metrics.censored_measures import COUNTED_TIMES as COUNTED_TIMES  # MOVED
from secondsite.metrics.censored_measures import DRAWN_TIMES as DRAWN_TIMES  # MOVED
from secondsite.metrics.censored_measures import FEWEST_IN_GROUP as FEWEST_IN_GROUP  # MOVED
from secondsite.metrics.censored_measures import RISK_GROUPS as RISK_GROUPS  # MOVED
from secondsite.metrics.censored_measures import RiskGroup as RiskGroup  # MOVED
from secondsite.metrics.censored_measures import (
    calibration_at_horizon as calibration_at_horizon,  # MOVED
)
from secondsite.metrics.censored_measures import risk_groups as risk_groups  # MOVED
