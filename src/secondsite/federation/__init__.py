"""Training across hospitals by messages, whatever carries them."""
