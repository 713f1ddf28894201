from secondsite.pruning.selectors import GreedyFeaturePruner as GreedyFeaturePruner  # MOVED
