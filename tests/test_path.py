import dataclasses

import jax
import numpy as np
import pytest

import npalp_jax as npalp
from tests.problems import ROWS, assert_close, envelope, exact_q, log_of, random_log

pytestmark = pytest.mark.usefixtures("float64")


def test_the_grid_path_matches_cold_solves():
    data, grid = random_log(0), np.array([3.0, 0.01, 50.0, 0.3, 1.0, 10.0])
    path = npalp.path(data.padded(48), grid, 0.9).check()
    np.testing.assert_array_equal(path.lipschitz, grid)
    for point, lipschitz in enumerate(grid):
        q = exact_q(data, lipschitz, 0.9)
        assert_close(path.q[point, :ROWS], q, 1e-12)
        assert_close(path.slope[point, :ROWS], (exact_q(data, lipschitz + 1e-6, 0.9) - q) / 1e-6, 1e-6)
        assert path.basic_samples[point] == len(
            set(envelope(data.state, q, lipschitz, data.state).argmax(axis=1))
        )
    values, slopes, basic = npalp.plot.path(path).axes
    assert_close(values.lines[-1].get_ydata(), path.q[np.argsort(grid), :ROWS].mean(axis=1), 1e-12)
    assert slopes.get_xscale() == "log"
    assert basic.lines[0].get_xdata().tolist() == sorted(grid)


def test_a_bad_grid_value_raises_or_fails_alone():
    grid = np.array([1.0, np.nan, -1.0, 2.0])
    with pytest.raises(npalp.InputError, match="lipschitz must be finite"):
        npalp.path(random_log(0), grid, 0.9)
    path = jax.jit(npalp.path)(random_log(0), grid, 0.9)
    assert path.status.tolist() == [0, npalp.Status.INVALID_LIPSCHITZ, npalp.Status.INVALID_LIPSCHITZ, 0]
    assert_close(path.q[3], exact_q(random_log(0), 2.0, 0.9), 1e-12)


def test_the_homotopy_by_hand():
    # The first row's successor takes the far reward, 4 - 3 L, until the near one, 2 - L, passes it.
    data = log_of((-9, 0, 0.0, 0, False), (3, 0, 4.0, 0, True), (1, 0, 2.0, 0, True))
    path = npalp.homotopy(data, 0.0, 0.5, breakpoints=3).check()
    assert path.lipschitz.tolist() == [0, 1, np.inf, np.inf]
    np.testing.assert_allclose(path.q[:, 0], [2, 0.5, np.nan, np.nan])
    np.testing.assert_allclose(path.slope[:2, 0], [-1.5, -0.5])


def tied(seed):
    data = random_log(seed)
    return dataclasses.replace(
        data, **{name: getattr(data, name).round() for name in ("state", "next_state", "reward")}
    )


def assert_exact_kinks(path, cold):
    kinks = np.asarray(path.lipschitz)[np.isfinite(path.lipschitz)]
    q, slope = np.asarray(path.q), np.asarray(path.slope)
    assert len(kinks) > 5
    ends = np.append(kinks[1:], 2 * kinks[-1]) if len(kinks) < len(q) else kinks[1:]
    for point, (low, high) in enumerate(zip(kinks, ends, strict=False)):
        assert high > low
        for lipschitz in (low, (low + high) / 2, high):
            assert_close(q[point] + slope[point] * (lipschitz - low), cold(lipschitz), 1e-9)
        assert point == 0 or (slope[point] - slope[point - 1]).max() > 1e-9


@pytest.mark.parametrize(
    ("data", "start"),
    [(random_log(0), 0.0), (random_log(1, terminal_share=0), 1.5), (tied(2), 0.0), (tied(3), 1.0)],
    ids=["from zero", "from above zero", "ties from zero", "ties from above zero"],
)
def test_values_are_linear_between_breakpoints_and_bend_at_each(data, start):
    path = npalp.homotopy(data, start, 0.9, breakpoints=400).check()
    assert (path.lipschitz[0], path.lipschitz[-1]) == (start, np.inf)
    assert_exact_kinks(path, lambda lipschitz: exact_q(data, lipschitz, 0.9))


def test_paths_with_neighbours():
    data = random_log(0)

    def cold(lipschitz):
        return np.asarray(npalp.solve(data, lipschitz, 0.9, neighbors=3, solver=npalp.PolicyIteration()).q)

    assert_exact_kinks(npalp.homotopy(data, 0.0, 0.9, breakpoints=30, neighbors=3).check(), cold)
    assert_close(npalp.path(data, [0.5, 4.0], 0.9, neighbors=3).q, [cold(0.5), cold(4.0)], 1e-10)


def test_the_float32_homotopy_follows_the_exact_values():
    data = random_log(0)
    with jax.enable_x64(False):
        path = jax.device_get(npalp.homotopy(data, 0.0, 0.9, breakpoints=60).check())
    for lipschitz, q in zip(path.lipschitz, path.q, strict=True):
        assert_close(q, exact_q(data, float(lipschitz), 0.9), 1e-4)
