"""A model of a log: learn its dynamics, reward and termination, run in it, and estimate a policy's return."""

from npalp_jax.model.domain import LearnedModel, learn
from npalp_jax.model.estimation import estimate

__all__ = ["LearnedModel", "estimate", "learn"]
