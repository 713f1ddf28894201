"""The model file and run folders, written atomically. No torch."""
