"""Model files, run folders and checkpoints, all written atomically and without torch."""
