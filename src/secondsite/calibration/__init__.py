"""Fit a calibration to risks, and choose the threshold of an alarm."""
