"""Any table, as people save it: its cells as text, numbers, times and labels."""
