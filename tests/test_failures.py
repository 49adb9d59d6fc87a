"""Bad input raises outside a trace, and fails its own problem inside one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from npalp_jax import Status
from tests.problems import ROWS, assert_close, exact_q, random_log, stack, with_entry

DATA = random_log(0, terminal_share=0)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"reward": np.zeros(ROWS - 1)}, "reward has shape"),
        ({"reward": np.zeros((ROWS, 2))}, "one number per row"),
        ({"action": np.zeros(3)}, "action has shape"),
        ({"next_state": np.zeros((ROWS, 3))}, "next_state has shape"),
        ({"valid": np.ones(2, bool)}, "valid has shape"),
        ({"state": np.zeros((0, 2))}, "empty"),
        ({"reward": np.zeros(ROWS, complex)}, "real numbers"),
    ],
)
def test_wrong_shapes_always_raise(transform, columns, message):
    with pytest.raises(npalp.InputError, match=message):
        transform(npalp.solve)(dataclasses.replace(DATA, **columns), 1.0, 0.9)


@pytest.mark.parametrize("entry", [npalp.solve, npalp.fit])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": with_entry(DATA, "reward", 3, np.nan)}, "reward is nan in row 3"),
        ({"data": with_entry(DATA, "state", (5, 1), np.inf)}, "state is inf in row 5, column 1"),
        ({"data": with_entry(DATA, "next_state", (2, 0), np.nan)}, "next_state is nan in row 2, column 0"),
        ({"data": with_entry(DATA, "action", 7, np.nan)}, "action is nan in row 7"),
        ({"data": with_entry(DATA, "terminal", 4, 0.5)}, "terminal must be true or false.*row 4"),
        ({"data": with_entry(DATA, "reward", 3, 1e300)}, "in float32, reward is inf in row 3"),
        ({"data": dataclasses.replace(DATA, valid=np.zeros(ROWS, bool))}, "no row is valid"),
        ({"data": {"state": []}}, "must be npalp.Transitions"),
        ({"lipschitz": -1.0}, "lipschitz must be finite and at least 0"),
        ({"lipschitz": np.nan}, "lipschitz must be finite"),
        ({"discount": 1.0}, r"discount must be in \[0, 1\)"),
        ({"discount": -0.1}, "discount must be in"),
        ({"metric": npalp.Metric.scaled([1, np.nan])}, "metric is nan"),
        ({"solver": npalp.PDHG(tolerance=-1)}, "tolerance must be"),
        ({"solver": "pdhg"}, "solver must be"),
        ({"neighbors": 0}, "neighbors must be"),
    ],
)
def test_wrong_values_raise_outside_a_trace(entry, arguments, message):
    with pytest.raises(npalp.InputError, match=message):
        entry(**{"data": DATA, "lipschitz": 1.0, "discount": 0.9} | arguments)


@pytest.mark.core
def test_a_bad_lane_fails_alone():
    good = dataclasses.replace(DATA, valid=np.ones(ROWS, bool), terminal=np.zeros(ROWS))
    lanes = [
        (good, 1.0, 0.9, 1.0, Status.CONVERGED),
        (with_entry(good, "reward", 3, np.nan), 1.0, 0.9, 1.0, Status.INVALID_DATA),
        (with_entry(good, "state", (3, 0), np.nan), 1.0, 0.9, 1.0, Status.INVALID_DATA),
        (with_entry(good, "terminal", 3, np.nan), 1.0, 0.9, 1.0, Status.INVALID_DATA),
        (dataclasses.replace(good, valid=np.zeros(ROWS, bool)), 1.0, 0.9, 1.0, Status.INVALID_DATA),
        (good, -1.0, 0.9, 1.0, Status.INVALID_LIPSCHITZ),
        (good, 1.0, 1.0, 1.0, Status.INVALID_DISCOUNT),
        (good, 1.0, 0.9, np.nan, Status.INVALID_METRIC),
        (with_entry(good, "reward", slice(None, None, 2), 3e38), 1.0, 0.9, 1.0, Status.OVERFLOW),
    ]

    def run(data, lipschitz, discount, scale, _):
        solution = npalp.solve(data, lipschitz, discount, metric=npalp.Metric.scaled(scale * jnp.ones(2)))
        return solution, solution.policy.value(jnp.zeros(2))

    batch = stack(lanes)
    solutions, values = jax.jit(jax.vmap(run))(*batch)
    np.testing.assert_array_equal(solutions.status, batch[-1])
    assert_close(solutions.q[0], exact_q(DATA, 1.0, 0.9), 1e-5)
    assert np.isfinite(values[0])
    assert all(np.isnan(array[1:]).all() for array in (solutions.q, solutions.error_bound, values))
    with pytest.raises(npalp.ConvergenceError, match="8 of 9 solves failed; in number 1, the data"):
        solutions.check()
    with pytest.raises(npalp.ConvergenceError, match="failed solve"):
        jax.tree.map(lambda leaf: leaf[1], solutions.policy).act([0.0, 0.0])
    with pytest.raises(npalp.InputError, match="batch of policies"):
        solutions.policy.act([0.0, 0.0])


@pytest.mark.parametrize(
    "solver", [npalp.PDHG(crossover=False, max_iterations=3), npalp.PolicyIteration(max_pricings=1)]
)
def test_a_solve_that_reaches_its_cap_says_so(solver):
    solution = npalp.solve(DATA, 0.5, 0.99, solver=solver)
    assert solution.status == Status.ITERATION_LIMIT
    assert not solution.converged
    assert solution.pdhg_iterations in (0, 3)
    assert abs(solution.q - exact_q(DATA, 0.5, 0.99)).max() <= solution.error_bound
    with pytest.raises(npalp.ConvergenceError, match="reached its cap"):
        solution.check()
    with pytest.raises(npalp.ConvergenceError, match="reached its cap"):
        npalp.fit(DATA, 0.99, lipschitz=0.5, metric=npalp.Metric(), solver=solver)
