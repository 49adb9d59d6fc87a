"""The paper's LP as printed, solved by HiGHS: the benchmark's rival and the tests' independent answer."""

import dataclasses

import numpy as np
from scipy import optimize, sparse, spatial

import npalp_jax as npalp


@dataclasses.dataclass(frozen=True)
class Answer:
    q: np.ndarray  # each row's backed-up value
    value: np.ndarray  # the value of each row's state


def solve_as_printed(
    data: npalp.Transitions, lipschitz: float, discount: float, norm: float = 2, tolerance: float = 1e-10
) -> Answer:
    """Use a variable for every state and non-terminal successor, and constrain every pair of them."""
    rows = len(data.reward)
    state = np.asarray(data.state, np.float64).reshape(rows, -1)
    reward = np.asarray(data.reward, np.float64)
    probability = np.ones((rows, 1)) if data.probability is None else np.asarray(data.probability, np.float64)
    next_state = np.asarray(data.next_state, np.float64).reshape(*probability.shape, -1)
    owner, outcome = np.nonzero(probability * ~np.asarray(data.terminal, bool).reshape(rows, -1))
    points = np.concatenate([state, next_state[owner, outcome]])
    identity = sparse.eye_array(len(points), format="csr")

    # r + discount E V(s') <= V(s), and V(b) - V(a) <= L d(a, b).
    entries = discount * probability[owner, outcome], (owner, rows + np.arange(len(owner)))
    expectation = sparse.csr_array(entries, shape=(rows, len(points)))
    first, second = np.nonzero(~np.eye(len(points), dtype=bool))
    distances = spatial.distance.cdist(points, points, "minkowski", p=norm)[first, second]
    result = optimize.linprog(
        np.ones(len(points)),
        A_ub=sparse.vstack([expectation - identity[:rows], identity[second] - identity[first]]),
        b_ub=np.concatenate([-reward, lipschitz * distances]),
        bounds=(None, None),
        method="highs",
        options={"primal_feasibility_tolerance": tolerance, "dual_feasibility_tolerance": tolerance},
    )
    if not result.success:
        raise RuntimeError(f"HiGHS failed: {result.message}")
    return Answer(q=reward + expectation @ result.x, value=result.x[:rows])
