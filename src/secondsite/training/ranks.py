from secondsite.training.devices import join_ranks as join_ranks  # MOVED
