"""Anybody's predictions, and a second model's beside them."""
