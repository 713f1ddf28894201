"""The layouts that stays come in. Each is read into an `Export`; a new one joins in `recognise`."""
