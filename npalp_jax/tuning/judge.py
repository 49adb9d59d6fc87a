"""Rank policies with no simulator: roll them out in a model that charges the worst where it does not know."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from npalp_jax.arrays import AnyArray, as_float, pytree, trailing
from npalp_jax.data.transitions import Notes
from npalp_jax.policy import Policy
from npalp_jax.report import Estimate
from npalp_jax.tuning.study import Model, Study

LANES = 64  # rollouts at once
ESTIMATE_BATCHES = 8
HORIZONS = 5  # a rollout lasts this many times 1 / (1 - discount),
STEPS = (500, 2000)  # but within this range: a slow drift may take far longer than the discount sees
FEW_EPISODES = 16
NOMINAL = 4  # rollouts from the median start
NEGLIGIBLE = 1e-3  # a rollout stops when its chance of still running is below this


@pytree
class _Rules:
    discount: AnyArray
    steps: AnyArray
    worst_reward: AnyArray  # of a step that goes on
    worst_ending: AnyArray


@pytree
class _Totals:
    """[lanes]"""

    returns: AnyArray
    discounted: AnyArray
    unknown: AnyArray  # the chance of having left the data


class ModelJudge:
    def __init__(self, study: Study, discount: float) -> None:
        self._study, self._discount = study, discount
        self._steps = int(np.clip(HORIZONS / (1 - discount), *STEPS))
        log = study.log
        reward, ends = log.reward[log.valid].astype(float), log.terminal[log.valid].all(axis=1)
        # An episode may end outside the data, with nothing more to earn, even if none ended inside it.
        self._worst = reward[~ends].min(initial=0), reward[ends].min(initial=0)

    def __call__(self, policy: Policy, batch: int) -> np.ndarray:
        """Score a batch of rollouts. Every policy meets the same starts and the same luck in that batch.

        A score is the mean of the discounted return and of the whole return, scaled to the same horizon.
        """
        episodes, random = self._study.episodes, self._study.random(f"batch {batch}")
        first = episodes.rows[episodes.first]
        # Some rollouts start anywhere in the log, so that a policy must also recover.
        anywhere = LANES * (3 if len(first) < FEW_EPISODES else 1) // 4
        rows = np.r_[
            np.resize(random.permutation(first), LANES - anywhere), random.choice(episodes.rows, anywhere)
        ]
        starts = self._study.log.state[rows].astype(float)
        # Logged starts are often scattered round the one state that the task really begins in.
        starts[:NOMINAL] = np.median(self._study.log.state[first].astype(float), axis=0)
        totals = self._roll_out(policy, starts, self._steps, random)
        return (totals.discounted + totals.returns / (self._steps * (1 - self._discount))) / 2

    def estimate(self, policy: Policy) -> Estimate:
        """Compare the policy with the log, from the log's own starts and for as long as its episodes last."""
        log, episodes, random = self._study.log, self._study.episodes, self._study.random("estimate")
        ends = log.terminal[episodes.rows].all(axis=1)
        lengths = episodes.lengths
        cut = lengths[~ends[episodes.first + lengths - 1]]
        steps = int(min(self._steps, np.median(cut) if 10 * len(cut) > len(lengths) else math.inf))
        # Few episodes, such as one long plant log, are read as many that are `steps` long.
        time = episodes.time % steps if len(lengths) < FEW_EPISODES else episodes.time
        first, counted = np.flatnonzero(time == 0), time < steps
        whole = (np.diff(first, append=len(time)) >= steps) | np.logical_or.reduceat(ends, first)
        reward = np.where(counted, log.reward[episodes.rows].astype(float), 0)
        chosen = random.permutation(np.flatnonzero(whole))[: ESTIMATE_BATCHES * LANES]
        logged, discounted = (
            np.add.reduceat(r, first)[chosen] for r in (reward, reward * self._discount**time)
        )

        starts = log.state[episodes.rows[first[chosen]]]
        lane = np.resize(np.arange(len(chosen)), (ESTIMATE_BATCHES, LANES))
        batches = [self._roll_out(policy, starts[own], steps, random) for own in lane]
        by_start = jax.tree.map(
            lambda *parts: np.bincount(lane.ravel(), np.concatenate(parts)) / np.bincount(lane.ravel()),
            *batches,
        )
        gain = by_start.returns - logged
        return Estimate(
            estimated_return=float(by_start.returns.mean()),
            logged_return=float(logged.mean()),
            estimated_discounted_return=float(by_start.discounted.mean()),
            logged_discounted_return=float(discounted.mean()),
            gain_error=float(gain.std(ddof=1) / math.sqrt(len(gain))) if len(gain) > 1 else None,
            steps=steps,
            unknown_share=float(by_start.unknown.mean()),
        )

    def _roll_out(
        self, policy: Policy, starts: np.ndarray, steps: int, random: np.random.Generator
    ) -> _Totals:
        coordinates = self._study.coordinates
        # With no notes or report, which are static, all policies of one size share the compiled rollout.
        policy = dataclasses.replace(
            policy, metric=coordinates.moved(policy.metric), notes=Notes(), report=None
        )
        discount, worst_reward, worst_ending = as_float(np.array([self._discount, *self._worst]))
        rules = _Rules(
            discount=discount, steps=np.int32(steps), worst_reward=worst_reward, worst_ending=worst_ending
        )
        starts = coordinates.state.centered(starts)
        totals = _roll_out(
            self._study.model, policy, rules, starts, random.integers(2**30, size=LANES, dtype=np.int32)
        )
        return jax.tree.map(lambda field: np.asarray(field, float), totals)


@jax.jit
def _roll_out(model: Model, policy: Policy, rules: _Rules, starts: jax.Array, luck: jax.Array) -> _Totals:
    Carry = tuple[
        jax.Array, jax.Array, jax.Array, _Totals
    ]  # time, state, the chance of still running, totals

    def advance(now: Carry) -> Carry:
        time, state, running, totals = now
        with jax.default_matmul_precision("highest"):
            outcome = model.step(state, policy.act(state), time, luck)
        lost, running = running * outcome.doubt, running * (1 - outcome.doubt)
        earned, left = jnp.where(running > 0, running * outcome.reward, 0), as_float(rules.steps - time)

        def step_total(horizon: jax.Array) -> jax.Array:
            return earned + lost * jnp.minimum(rules.worst_ending, rules.worst_reward * horizon)

        discounted = step_total((1 - rules.discount**left) / (1 - rules.discount))
        totals = _Totals(
            returns=totals.returns + step_total(left),
            discounted=totals.discounted + rules.discount ** as_float(time) * discounted,
            unknown=totals.unknown + lost,
        )
        running *= 1 - outcome.ends
        goes_on = running > NEGLIGIBLE
        state = jnp.where(trailing(goes_on, state.ndim), outcome.state, state)
        return time + 1, state, jnp.where(goes_on, running, 0), totals

    zero = jnp.zeros(len(starts))
    first = jnp.int32(0), starts, zero + 1, _Totals(returns=zero, discounted=zero, unknown=zero)
    return lax.while_loop(lambda now: (now[0] < rules.steps) & (now[2] > 0).any(), advance, first)[3]
