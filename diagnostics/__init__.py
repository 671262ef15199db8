"""Traces, detectors, doctor checks, comparisons and benchmarks."""
