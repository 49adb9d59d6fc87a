"""The linear program, its solvers, and what is derived from its solution."""
