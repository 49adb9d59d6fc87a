"""A policy: how it acts, what it remembers, its file, its ONNX model and the report of how it was chosen."""

from npalp_jax.policy.acting import Controller
from npalp_jax.policy.estimate import Estimate
from npalp_jax.policy.policy import Explanation, Policy, load
from npalp_jax.policy.report import Report

__all__ = ["Controller", "Estimate", "Explanation", "Policy", "Report", "load"]
