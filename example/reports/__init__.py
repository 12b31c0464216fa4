"""One report schedule for each customer. `tasks.py` is the part to copy."""
