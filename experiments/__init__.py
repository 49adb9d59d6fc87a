"""Benchmarks and examples. Run each from the repository root, as `python -m experiments.NAME`."""
