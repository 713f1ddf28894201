"""Read tables as people save them, and interpret their cells as text, numbers, times or labels."""
