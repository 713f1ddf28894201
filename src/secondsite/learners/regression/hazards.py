from secondsite.learners.regression.likelihood import Hazards as Hazards  # MOVED
