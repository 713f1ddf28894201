from secondsite.learners.twin.fit import UNDERSAMPLING as UNDERSAMPLING  # MOVED
