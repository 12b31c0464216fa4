"""What an operator can see and do. The command line and the dashboard only show what they get from here."""
