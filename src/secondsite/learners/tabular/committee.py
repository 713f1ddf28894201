from secondsite.learners.tabular.model import Committee as Committee  # MOVED
