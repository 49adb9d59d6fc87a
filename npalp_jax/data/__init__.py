"""Logged experience, and what it says about itself."""
