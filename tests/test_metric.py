import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import npalp_jax as npalp
from experiments.printed_lp import solve_as_printed
from tests.problems import assert_close, random_log

STATES = np.random.default_rng(0).normal(size=(50, 3)) @ [[1, 20, 0], [0, 5, 0], [1, 0, 0.1]]


@pytest.mark.parametrize(("norm", "expected"), [(1, 14), (2, 10), (math.inf, 8)])
def test_each_kind_of_metric_gives_a_hand_computed_distance(norm, expected):
    first, second = [[1.0, 1.0]], [[4.0, 2.0]]
    for metric in (
        npalp.Metric.scaled([2, 8], norm=norm),
        npalp.Metric.linear([[0, 2, 0], [8, 0, 0]], norm=norm),
        npalp.Metric.from_function(lambda scale, state: scale * state, jnp.array([2.0, 8.0]), norm=norm),
    ):
        np.testing.assert_allclose(metric.distance(first, second), [expected])
    np.testing.assert_allclose(npalp.Metric.euclidean(norm=norm).distance([[0, 0]], [[6, 8]]), [expected])


@pytest.mark.parametrize("norm", [1, math.inf])
def test_solve_uses_the_metric(norm):
    data = random_log(3)
    metric = npalp.Metric.from_function(lambda scale, state: jnp.tanh(scale * state), 0.7, norm=norm)
    solution = npalp.solve(data, 3.0, 0.9, metric=metric, solver=npalp.PolicyIteration())
    mapped = npalp.Transitions(
        **vars(data) | {"state": np.tanh(0.7 * data.state), "next_state": np.tanh(0.7 * data.next_state)}
    )
    assert_close(solution.q, solve_as_printed(mapped, 3.0, 0.9, norm).q, 1e-5)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["host", "jit"])
def test_standardized_and_pca_ignore_padding_and_constant_columns(transform):
    padded = np.pad(np.c_[STATES, np.full(50, 7.1)], ((0, 9), (0, 0)), constant_values=np.nan)
    valid = np.arange(59) < 50
    scores = (STATES - STATES.mean(axis=0)) / STATES.std(axis=0)
    queries = np.c_[STATES, np.full(50, 7.101)]

    metric = transform(lambda s, v: npalp.Metric.standardized(s, valid=v))(padded, valid)
    assert_close(metric.embed(queries), np.c_[scores, np.zeros(50)], 1e-5)
    metric = transform(lambda s, v: npalp.Metric.pca(s, components=2, valid=v))(padded, valid)
    assert_close(abs(metric.embed(queries)), abs(scores @ np.linalg.svd(scores)[2][:2].T), 1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: npalp.Metric.euclidean(norm=3), "norm must be"),
        (lambda: npalp.Metric.pca(STATES, components=4), "from 1 to 3"),
        (lambda: npalp.Metric.linear([1, 2]), "matrix must have shape"),
        (lambda: npalp.Metric.standardized([[1.0], [np.nan]]), "nan in row 1, column 0"),
        (lambda: npalp.Metric.standardized(np.zeros((0, 2))), "empty"),
        (lambda: npalp.Metric.scaled([1, 2]).embed(STATES), "states have 3 columns"),
    ],
)
def test_bad_arguments_name_the_cause(make, message):
    with pytest.raises(npalp.InputError, match=message):
        make()
