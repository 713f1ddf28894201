from secondsite.forecasting.scoring import next_step_draws as next_step_draws  # MOVED
from secondsite.forecasting.scoring import next_step_errors as next_step_errors  # MOVED
