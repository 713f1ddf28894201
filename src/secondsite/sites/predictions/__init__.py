"""Read the predictions of any model, and match a second model's predictions to them."""
