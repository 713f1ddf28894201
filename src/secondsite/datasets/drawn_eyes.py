from secondsite.datasets.drawn_fundi import true_effect as true_effect  # MOVED
