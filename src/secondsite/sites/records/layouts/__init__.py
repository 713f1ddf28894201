"""Read each layout that stays come in into `RawStays`. A new layout is added in `recognise`."""
