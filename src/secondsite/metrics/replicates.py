from secondsite.experiments.findings import compare_over_seeds as compare_over_seeds  # MOVED
from secondsite.experiments.findings import over_seeds as over_seeds  # MOVED
