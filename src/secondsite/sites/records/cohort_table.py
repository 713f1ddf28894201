from secondsite.sites.records.cohorts import COHORT_TARGET as COHORT_TARGET  # MOVED
from secondsite.sites.records.cohorts import CohortTable as CohortTable  # MOVED
from secondsite.sites.records.cohorts import stays_class as stays_class  # MOVED
