from secondsite.federation.flower.superlink import fedavg as fedavg  # MOVED
