from secondsite.learners.twin.predictor import is_image_state as is_image_state  # MOVED
