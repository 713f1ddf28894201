"""Arrays in, numbers out: ranking, calibration, net benefit, utility, bootstrap. No torch."""
