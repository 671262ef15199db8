"""Detectors of text that was sampled from a broken distribution."""
