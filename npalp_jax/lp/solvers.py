"""The choice of solver, and its settings."""

import numpy as np
from jax.typing import ArrayLike

from npalp_jax._util.arrays import is_traced
from npalp_jax._util.pytrees import pytree, static
from npalp_jax.errors import InputError

MAX_PRICINGS = 10_000


@pytree
class PDHG:
    """Restarted, reflected Halpern PDHG, and then by default a crossover to the exact vertex.

    tolerance: the Bellman residual to stop at, as a share of the largest value. By default 1e-3 with
    crossover; without, 5e-4 (1 - discount), for an error under 1e-3, or float rounding if that is more.
    max_iterations: PDHG's cap. By default the steps of 300 restarts with crossover, and of 1,000 without.
    max_pricings: the crossover's cap.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> solution = npalp.solve(data, 2.0, 0.5, solver=npalp.PDHG(crossover=False))
    >>> bool(solution.error_bound < 0.01), int(solution.crossover_iterations)
    (True, 0)
    """

    crossover: bool = static(True)
    tolerance: ArrayLike | None = None
    max_iterations: ArrayLike | None = None
    max_pricings: ArrayLike = MAX_PRICINGS


@pytree
class PolicyIteration:
    """The crossover from a cold start, for at most `max_pricings` passes over all pairs.

    It gives the default solver's values, and is the faster of the two on a CPU.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> npalp.solve(data, 2.0, 0.5, solver=npalp.PolicyIteration()).q.tolist()
    [1.0, 2.0]
    """

    max_pricings: ArrayLike = MAX_PRICINGS


Solver = PDHG | PolicyIteration


def checked_solver(solver: Solver | None) -> Solver:
    solver = PDHG() if solver is None else solver
    if not isinstance(solver, Solver):
        raise InputError(f"solver must be npalp.PDHG() or npalp.PolicyIteration(), not {solver!r}")
    for name, least, most in (("tolerance", 0, 1), ("max_iterations", 1, 2**30), ("max_pricings", 1, 2**30)):
        value = getattr(solver, name, None)
        if value is not None and not is_traced(value) and (np.ndim(value) or not least <= value <= most):
            raise InputError(f"{name} must be one number from {least} to {most}, not {value}")
    return solver
