"""Detectors of loops: exact repetition, and the kinds that have no fixed period."""
