"""Arrays in, numbers out: ranking, calibration and utility. No torch."""
