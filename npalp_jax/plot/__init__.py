"""Pictures. Each function returns a Matplotlib figure, and needs no display."""

from npalp_jax.plot.control import control
from npalp_jax.plot.files import picture_format, save
from npalp_jax.plot.runs import sweep
from npalp_jax.plot.solutions import path, value_and_action
from npalp_jax.plot.trials import tuning

__all__ = ["control", "path", "picture_format", "save", "sweep", "tuning", "value_and_action"]
