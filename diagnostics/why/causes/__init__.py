"""The possible causes of a fault, one to a file. `order.py`, a folder up, lists them."""
