"""Minimise cost . w subject to matrix w >= floor, by HiGHS on the few rows that matter.

This calls HiGHS itself and not SciPy's `linprog`, which cannot keep the basis from one round to the next.
"""

import enum
from typing import NamedTuple

import highspy
import numpy as np
from scipy import sparse

TOLERANCE = 1e-6  # of a violated row, over the largest floor; HiGHS's own is 1e-7
FIRST_ROWS, ADDED_ROWS = 32, 24
PIVOTS_PER_ROW, INTERIOR_ITERATIONS = 20, 300  # the caps of one solve


class Status(enum.IntEnum):
    """How a parametric program ended. After any status but the first, the weights are NaN.

    >>> data = npalp.Transitions(
    ...     state=[0, 1], action=[0, 1], reward=[0, 1], next_state=[1, 1], terminal=[False, False]
    ... )
    >>> solution = npalp.parametric.alp(data, lambda state: 0 * state[None], 0.5, constant=False)
    >>> npalp.parametric.Status(int(solution.status)).name
    'INFEASIBLE'
    """

    CONVERGED = 0
    UNBOUNDED = 1
    INFEASIBLE = 2
    INVALID_INPUT = 3
    SOLVER_FAILED = 4


class Answer(NamedTuple):
    status: Status
    weights: np.ndarray
    rows: np.ndarray  # the last ones that HiGHS was given


_STATUSES = {
    highspy.HighsModelStatus.kOptimal: Status.CONVERGED,
    highspy.HighsModelStatus.kInfeasible: Status.INFEASIBLE,
    highspy.HighsModelStatus.kUnbounded: Status.UNBOUNDED,
}


def minimize(cost: np.ndarray, matrix: np.ndarray, floor: np.ndarray, budget: float | None) -> Answer:
    """With a `budget`, the first column is positive, and the other weights' 1-norm is at most that."""
    # HiGHS's tolerances are absolute.
    unit = abs(floor).max() or 1.0
    rows = np.unique(np.linspace(0, len(floor) - 1, FIRST_ROWS).astype(int))
    if budget is not None:
        answer = _generate(cost, matrix, floor / unit, rows, budget=budget / unit)
        return answer._replace(weights=answer.weights * unit)
    size = abs(matrix).max(axis=0)
    size = np.where(size > 0, size, np.where(cost != 0, abs(cost), 1))
    answer = _minimize_free(cost / size, matrix / size, floor / unit, rows)
    return answer._replace(weights=answer.weights * unit / size)


def _minimize_free(cost: np.ndarray, matrix: np.ndarray, floor: np.ndarray, rows: np.ndarray) -> Answer:
    """A few rows leave the program unbounded even if all do not, so first look for a ray of descent."""
    cost = cost / (abs(cost).max() or 1.0)
    ray = _generate(cost, matrix, np.zeros_like(floor), rows, box=1.0)
    if ray.status is Status.CONVERGED and cost @ ray.weights < -1000 * TOLERANCE:
        point = _generate(np.zeros_like(cost), matrix, floor, rows)
        return point if point.status else _failure(Status.UNBOUNDED, cost, rows)
    return _generate(cost, matrix, floor, ray.rows)


def _generate(
    cost: np.ndarray,
    matrix: np.ndarray,
    floor: np.ndarray,
    rows: np.ndarray,
    budget: float | None = None,
    box: float = np.inf,
) -> Answer:
    """Solve on `rows`, add rows that the answer violates, and repeat until there are none."""
    model = _Model(cost, budget, box)
    held, dropped = rows[:0], np.zeros(len(floor), bool)
    while True:
        model.add(matrix[rows], floor[rows])
        held = np.r_[held, rows]
        status, weights = model.solve()
        if status and (status is not Status.UNBOUNDED or len(held) == len(floor)):
            return _failure(status, cost, held)
        if status:  # only all the rows can confirm that it is unbounded
            rows = np.setdiff1d(np.arange(len(floor)), held)
            rows = rows[:: max(1, len(rows) // len(held))]
            continue
        if budget is not None and (flat := _constant_if_optimal(cost, matrix, floor, weights)) is not None:
            return Answer(status, flat, held)
        violation = floor - matrix @ weights
        # Slack rows only slow the next solve. Dropping each at most once cannot cycle.
        slack = (violation[held] < -1000 * TOLERANCE) & ~dropped[held]
        violation[held] = 0
        violated = np.flatnonzero(violation > TOLERANCE)
        if not violated.size:
            return Answer(status, weights, held)
        model.drop(np.flatnonzero(slack))
        dropped[held[slack]] = True
        held, rows = held[~slack], _spread(violated, violation, ADDED_ROWS * (4 if model.interior else 1))


def _constant_if_optimal(
    cost: np.ndarray, matrix: np.ndarray, floor: np.ndarray, relaxed: np.ndarray
) -> np.ndarray | None:
    """Return the least feasible constant, if the weights that are best on some rows do no better.

    That ends the slowest case, a log with no reward, in which every row is tight.
    """
    flat = np.zeros_like(cost)
    flat[0] = (floor / matrix[:, 0]).max()
    return flat if cost @ (flat - relaxed) <= TOLERANCE * cost[0] / matrix[:, 0].min() else None


def _spread(violated: np.ndarray, violation: np.ndarray, count: int) -> np.ndarray:
    """Pick the worst row of each stretch of the log, since the worst rows of all are much alike."""
    stretches = np.array_split(violated, min(len(violated), count))
    return np.array([stretch[violation[stretch].argmax()] for stretch in stretches])


class _Model:
    """An LP that gains and loses rows. Under a budget, each bounded weight is a difference of two columns."""

    def __init__(self, cost: np.ndarray, budget: float | None, box: float):
        self._width, self._split = len(cost), budget is not None
        self._highs, self._refused = highspy.Highs(), False  # it refuses entries above 1e15
        # Presolve finds nothing in dense rows, and scaling them by their tiniest entries slows the simplex.
        self._set(output_flag=False, presolve="off", simplex_scale_strategy=0)
        self.interior = False  # whether the interior-point method has taken over from the simplex
        prices = self._columns(cost[None])[0]
        every = np.arange(len(prices), dtype=np.int32)
        lower = np.where(self._split & (every > 0), 0, -box)
        self._highs.addVars(len(prices), lower, np.full(len(prices), box))
        self._highs.changeColsCost(len(prices), every, prices)
        if budget is not None:
            self._highs.addRow(-np.inf, budget, len(prices) - 1, every[1:], np.ones(len(prices) - 1))

    def add(self, matrix: np.ndarray, floor: np.ndarray) -> None:
        rows, ceiling = sparse.csr_array(self._columns(matrix)), np.full_like(floor, np.inf)
        added = self._highs.addRows(
            len(floor), floor, ceiling, rows.nnz, rows.indptr[:-1], rows.indices, rows.data
        )
        self._refused |= added == highspy.HighsStatus.kError

    def drop(self, indices: np.ndarray) -> None:
        self._highs.deleteRows(len(indices), (indices + self._split).astype(np.int32))

    def solve(self) -> tuple[Status, np.ndarray]:
        if self._refused:
            return Status.SOLVER_FAILED, np.empty(0)
        self._set(simplex_iteration_limit=PIVOTS_PER_ROW * max(self._highs.getNumRow(), 100))
        self._highs.run()
        if self._highs.getModelStatus() not in _STATUSES and not self.interior:
            # With nearly dependent features and many tight rows, as in a log with no reward, pivots cycle.
            self.interior = True
            self._set(solver="ipm", run_crossover="off", ipm_iteration_limit=INTERIOR_ITERATIONS)
            self._highs.clearSolver()
            self._highs.run()
        status = _STATUSES.get(self._highs.getModelStatus(), Status.SOLVER_FAILED)
        weights, negative = np.split(np.array(self._highs.getSolution().col_value), [self._width])
        weights[1 : 1 + len(negative)] -= negative
        return status, weights

    def _set(self, **options: bool | int | str) -> None:
        for name, value in options.items():
            self._highs.setOptionValue(name, value)

    def _columns(self, matrix: np.ndarray) -> np.ndarray:
        return np.hstack([matrix, -matrix[:, 1:]]) if self._split else matrix


def _failure(status: Status, cost: np.ndarray, rows: np.ndarray) -> Answer:
    return Answer(status, np.full_like(cost, np.nan), rows)
