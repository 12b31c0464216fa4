"""What an operator can see and do. The command line only prints what it gets from here."""
