"""The statistics of a validation, computed from arrays and without torch."""
