"""The paper's experiment: learn from random episodes of a domain, then act in it."""

from collections.abc import Callable

import jax

from npalp_jax import domains
from npalp_jax._util.arrays import ArrayInput
from npalp_jax.data.transitions import Transitions
from npalp_jax.lp.solve import solve
from npalp_jax.lp.solvers import Solver
from npalp_jax.policy import Policy

# From a log to a policy, or a function of one state, and whether the solve converged.
Training = Callable[[Transitions], tuple[Policy | Callable[[jax.Array], jax.Array], jax.Array]]


def trial(
    key: jax.Array,
    domain: domains.Domain,
    episodes: int,
    learner: Training,
    *,
    test_episodes: int = 1,
    steps: int | None = None,
) -> dict[str, jax.Array]:
    """Collect, learn and evaluate. The run fails if the learner does, or if the log did not fit its table.

    The same key gives every learner the same log and the same test starts.

    Args:
        episodes, test_episodes: how many to learn from, and to evaluate on.
        learner: from a log to a policy, or a function of one state, and whether it converged.
        steps: the cap on a test episode, by default the domain's.

    Returns:
        One number each of "return", "discounted_return", "length", "transitions" and "failed".

    >>> def idle(data):
    ...     return lambda state: 0.0, jax.numpy.bool_(True)
    >>> pendulum = npalp.domains.InvertedPendulum()
    >>> float(npalp.sweeps.trial(jax.random.key(0), pendulum, 2, idle, steps=3)["return"])
    3.0
    """
    train, test = jax.random.split(key)
    collection = domains.collect(domain, train, episodes)
    policy, converged = learner(collection.data)
    evaluation = domains.evaluate(domain, policy, test, test_episodes, steps=steps)
    return {
        "return": evaluation.returns.mean(),
        "discounted_return": evaluation.discounted_returns.mean(),
        "length": evaluation.lengths.astype(float).mean(),
        "transitions": collection.data.valid.sum(),
        "failed": ~converged | (collection.overflow > 0),
    }


def npalp_trial(
    key: jax.Array,
    domain: domains.Domain,
    episodes: int = 100,
    lipschitz: ArrayInput | None = None,
    *,
    neighbors: int = 1,
    solver: Solver | None = None,
    test_episodes: int = 1,
    steps: int | None = None,
) -> dict[str, jax.Array]:
    """Run a `trial` of NP-ALP, with the domain's metric and discount, and by default its L.

    `lipschitz`, `neighbors` and `solver` are as for `solve`. The rest, and the result, are as for `trial`.

    >>> pendulum, solver = npalp.domains.InvertedPendulum(), npalp.PolicyIteration()
    >>> result = npalp.sweeps.npalp_trial(jax.random.key(0), pendulum, 2, solver=solver, steps=3)
    >>> float(result["length"]), bool(result["failed"])
    (3.0, False)
    """
    lipschitz = domain.lipschitz if lipschitz is None else lipschitz

    def learner(data: Transitions) -> tuple[Policy, jax.Array]:
        metric = domain.metric(data)
        solution = solve(data, lipschitz, domain.discount, metric=metric, neighbors=neighbors, solver=solver)
        return solution.policy, solution.converged

    return trial(key, domain, episodes, learner, test_episodes=test_episodes, steps=steps)
