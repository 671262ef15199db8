"""Benchmarks. `plan` makes the configurations and tests, `runner` measures the rows, and `formats` prints them."""
