"""`fit`: the host's way from a log to a policy. It checks, reports progress and raises."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jax.sharding import Mesh

from npalp_jax._util.arrays import ArrayInput, is_traced
from npalp_jax._util.progress import activity
from npalp_jax.data.repeats import pooled
from npalp_jax.data.transitions import Transitions, checked
from npalp_jax.errors import InputError
from npalp_jax.lp.neighbors import Neighbors
from npalp_jax.lp.problem import checked_discount
from npalp_jax.lp.solvers import PolicyIteration, Solver, checked_solver
from npalp_jax.metric import Metric
from npalp_jax.policy import Policy
from npalp_jax.tuning.cones import fit_cones

DISCOUNT = 0.99
MOST_HISTORY = 200

PerInput: TypeAlias = ArrayInput | Mapping[str, ArrayInput]
Columns: TypeAlias = str | int | Sequence[str | int]


def fit(
    data: Transitions,
    discount: float | None = None,
    *,
    lipschitz: ArrayInput | None = None,
    metric: Metric | None = None,
    neighbors: int | Neighbors | None = None,
    history: int | None = None,
    bounds: PerInput | None = None,
    max_move: PerInput | None = None,
    move_price: PerInput | None = None,
    avoid: str | Sequence[str] | None = None,
    setpoints: Columns | None = None,
    disturbances: Columns | None = None,
    like: Policy | None = None,
    seed: int = 0,
    judge: Any = None,
    refine: bool = False,
    solver: Solver | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Policy:
    """Return a policy for a log. What is left out is chosen from the log, and `policy.report` tells how.

    The log of a regulated plant gets a linear law under the cones. Any other log gets the paper's policy, as
    does any fit with `lipschitz`, `metric`, `neighbors`, `judge` or `refine`.

    Args:
        data: n transitions, in order of time if the policy may need history.
        discount: in [0, 1); 0.99 by default.
        lipschitz: the most that value may change per unit of distance. Alone, it goes with the standardised
            metric.
        metric: the distance between states.
        neighbors: how many samples to average over, for noise.
        history: how many past steps the policy uses.
        bounds, max_move, move_price: an input's (low, high), its largest move in a step, and the reward lost
            for each unit that it moves. One for all inputs, one for each, or a mapping from their names.
        avoid: conditions on the state to stay out of, such as "temp > 77".
        setpoints, disturbances: the state's columns that no action moves, by name or position.
        like: an earlier policy, whose settings stand in for those left out. Nothing is searched again.
        seed: the same log and seed give the same policy.
        judge: a simulator to rank the candidates, in place of a model of the log: a domain, a Gymnasium
            environment or its name, or a function from a policy to its returns.
        refine: also try a metric refined by gradient descent.
        solver, mesh: the solver of the last solve, and devices to share it among.
        progress: show progress, if stderr is a terminal.

    Raises:
        InputError: for data or settings that cannot be used.
        ConvergenceError: if the solve fails.

    >>> data = npalp.read({"obs": [0.0, 1.0, 0.0], "action": [1, 0, 1], "reward": [1, 1, 1]})
    >>> npalp.fit(data, 0.9, lipschitz=10.0, neighbors=1).act([0.1, 0.9]).tolist()
    [1, 0]
    """
    if is_traced(data, discount, lipschitz, metric):
        raise InputError("fit runs on the host: use npalp.solve inside jit, vmap or grad")
    log = checked(data)
    if refine and (lipschitz is not None or metric is not None):
        raise InputError("refine changes the metric, so give it neither a metric nor lipschitz")
    if history is not None and not (isinstance(history, int | np.integer) and 0 <= history <= MOST_HISTORY):
        raise InputError(f"history must be a count of past steps, at most {MOST_HISTORY}, not {history!r}")
    if history and judge is not None:
        raise InputError("a judge ranks only policies with no history: leave one of the two out")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise InputError(f"seed must be a whole number of at least 0, not {seed!r}")
    wanted: dict[str, Any] = {
        "bounds": bounds,
        "max_move": max_move,
        "move_price": move_price,
        "avoid": avoid,
    }
    wanted |= {"setpoints": setpoints, "disturbances": disturbances}
    wanted = {name: value for name, value in wanted.items() if value is not None}
    paper: dict[str, Any] = {"lipschitz": lipschitz, "metric": metric, "neighbors": neighbors, "judge": judge}
    paper = {name: value for name, value in (paper | {"refine": refine or None}).items() if value is not None}
    if like is not None:
        _require_same_columns(like, log)
        discount = float(str(np.asarray(like.discount))) if discount is None else discount
        history, earlier = like.history if history is None else history, dict(like.settings or {})
        count = earlier.pop("neighbors", like.report.chosen.neighbors if like.report else 1)
        wanted = earlier | wanted
        if like.law is None and not refine and history == like.history:
            paper = {
                "lipschitz": np.asarray(like.lipschitz),
                "metric": like.metric,
                "neighbors": count,
            } | paper
            log = (like.report and like.report.pooled and pooled(log)) or log
    discount = DISCOUNT if discount is None else discount
    checked_discount(discount)

    with activity("Preparing the log", progress) as show:
        settings: dict[str, Any] = {
            "lipschitz": None,
            "metric": None,
            "neighbors": None,
            "mesh": mesh,
            "show": show,
        }
        solve: Callable[..., Policy] = functools.partial(
            fit_cones, discount=discount, seed=seed, solver=checked_solver(solver), **settings | paper
        )
        if {"lipschitz", "neighbors"} <= paper.keys() and not wanted and not history:
            policy = solve(log)
        else:
            # This imports SciPy and pandas, which a fit with all its settings does not need.
            from npalp_jax.tuning.form import fit_any_form

            policy = fit_any_form(
                log,
                float(discount),
                wanted,
                solve,
                # A linear law's LP is small, and compiling PDHG for it would double the time of the fit.
                functools.partial(solve, neighbors=1, solver=solver or PolicyIteration()),
                paper_options=list(paper),
                had_law=like is not None and like.law is not None,
                history=history,
                seed=seed,
                show=show,
            )
    count = policy.report.chosen.neighbors if policy.report else paper.get("neighbors", 1)
    remembered = {**(policy.settings or {}), "neighbors": int(getattr(count, "count", count))}
    return dataclasses.replace(policy, settings=remembered)


def _require_same_columns(like: Policy, log: Transitions) -> None:
    if not isinstance(like, Policy):
        raise InputError(f"like must be an npalp.Policy, not {type(like).__name__}")
    like.require_solved()
    own, logged = like.notes.state_names, log.notes.state_names
    is_reordered = own != logged and sorted(own) == sorted(logged)
    if like.state_shape != log.state.shape[1:] or is_reordered:
        found, wanted = logged or log.state.shape[1:], own or like.state_shape
        raise InputError(f"the log's states are {found}, but the policy's are {wanted}")
