"""`fit`: propose policies for a log, and rank them. docs/tuning.md has the method."""
