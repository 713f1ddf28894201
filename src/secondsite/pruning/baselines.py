from secondsite.pruning.selectors import L1Pruner as L1Pruner  # MOVED
from secondsite.pruning.selectors import MagnitudePruner as MagnitudePruner  # MOVED
