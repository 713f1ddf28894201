from secondsite.calibration.calibrator import Calibrations as Calibrations  # MOVED
from secondsite.calibration.calibrator import calibrated as calibrated  # MOVED
from secondsite.calibration.calibrator import refit as refit  # MOVED
from secondsite.calibration.calibrator import refit_after_pruning as refit_after_pruning  # MOVED
from secondsite.calibration.calibrator import risks_of as risks_of  # MOVED
from secondsite.calibration.calibrator import temperature as temperature  # MOVED
