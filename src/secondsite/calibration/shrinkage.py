from secondsite.calibration.calibrator import Spread as Spread  # MOVED
from secondsite.calibration.calibrator import refit as shrunk_refit  # MOVED  # noqa: F401
from secondsite.calibration.calibrator import spreads_in as spreads_in  # MOVED
