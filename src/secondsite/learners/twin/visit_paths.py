from secondsite.learners.twin.paths import PairForecasts as PairForecasts  # MOVED
from secondsite.learners.twin.paths import Route as Route  # MOVED
from secondsite.learners.twin.paths import forecast_pairs as forecast_pairs  # MOVED
from secondsite.learners.twin.paths import paths_along as paths_along  # MOVED
from secondsite.learners.twin.paths import routes_to as routes_to  # MOVED
from secondsite.learners.twin.paths import visit_pairs as visit_pairs  # MOVED
