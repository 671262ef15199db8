"""Detectors of faults on the way from tokens to text: leaked markers and control tokens, lost bytes and spaces."""
