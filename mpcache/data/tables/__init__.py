"""Tables of labels, in every format. Start at reading.py."""
