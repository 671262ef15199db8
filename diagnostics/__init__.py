"""Traces, detectors, doctor checks, comparisons and benchmarks."""

import tokenglass.configs.moved  # noqa: F401
