"""Benchmarks. Each module is run from the checkout as ``python -m benchmarks.NAME``."""
