"""Simulated plants, and a benchmark of `fit` on their logs against PI and MPC."""
