"""Forecast with a twin, score its forecasts, search for plans, and follow a live patient."""
