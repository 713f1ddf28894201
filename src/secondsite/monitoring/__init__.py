"""Follow a model at one hospital over time: its case mix, its calibration, and alarms."""
