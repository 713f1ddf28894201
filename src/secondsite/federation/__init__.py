"""Train across hospitals by messages. `flower/` carries them, and the rest works without it."""
