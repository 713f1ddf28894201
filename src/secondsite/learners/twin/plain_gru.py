from secondsite.learners.twin.model import PlainGru as PlainGru  # MOVED
