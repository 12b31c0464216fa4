"""What every kind of store must do, against real servers."""
