"""What can be run again: a local reply, or a server's. `subject.py` says what the causes may ask of either."""
