"""What runs in the worker process. Diagnostics reach the model through `lab` and `sequence`."""
