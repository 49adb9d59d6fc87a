"""A model of a plant from a historian's log: what is steered, how it responds, and what is rewarded."""
