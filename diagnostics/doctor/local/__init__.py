"""Checks of a local model. All but `suite` runs in the worker."""
