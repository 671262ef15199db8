"""Checks of a local model. They run in the worker."""
