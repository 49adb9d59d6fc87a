"""Fit each plant's logs with the defaults, and score the policies on the true plants.

python -m experiments.plants [--dither SHARE] [--logs N] [--only NAME] [--no-mpc]
"""

import argparse
import dataclasses
import time

import numpy as np

import npalp_jax as npalp
from experiments.plants import mpc
from experiments.plants.catalogue import PLANTS
from experiments.plants.plant import DISCOUNT

SETTLED = 20  # steps at the start that no score counts


def mean_reward(plant, control):
    """Return the reward of a step as the log counts it, from the noisy measurements."""
    seen, count = plant.run(control, np.random.default_rng(98), 32, 1000)[0], len(plant.scale)
    return -(abs(seen[:, 1:, :count] - seen[:, :-1, -count:]) / plant.scale)[:, SETTLED:].mean()


def offset(plant, control):
    """Return the largest mean error at constant setpoints, in deviations of the sensor's noise."""
    steady, count = type("Steady", (type(plant),), {"hold": np.inf})(), len(plant.scale)
    seen = steady.run(control, np.random.default_rng(97), 8, 3000)[0][:, 500:]
    return (abs((seen[..., :count] - seen[..., -count:]).mean(axis=1)) / plant.noise[:count]).max()


def trial(plant, seed, dither, with_mpc):
    log, started = plant.log(seed, dither=dither), time.perf_counter()
    policy = npalp.fit(npalp.Transitions(**log), DISCOUNT, progress=False)
    seconds, estimate = time.perf_counter() - started, policy.report.estimate
    (cost, move), reward = plant.score(policy.controller()), mean_reward(plant, policy.controller())
    linear = dataclasses.replace(policy, law=dataclasses.replace(policy.law, corrections=None))
    low, high = estimate.interval or (np.nan, np.nan)
    return {
        "log": -log["reward"].mean(),
        "mpc": mpc.best_score(plant, log)[0] if with_mpc else np.nan,
        "cost": cost,
        "move": move,
        "linear": plant.score(linear.controller())[0],
        "cones": policy.law.corrections is not None,
        "offset": offset(plant, policy.controller()),
        "better": estimate.beats_log,
        "worse": reward < log["reward"].mean(),
        "decided": estimate.interval is not None,
        "holds": low <= reward * estimate.steps <= high,
        "seconds": seconds,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dither", type=float, default=0.05, help="As a share of the input's range.")
    parser.add_argument("--logs", type=int, default=5)
    parser.add_argument("--only", choices=list(PLANTS), nargs="+", default=list(PLANTS))
    parser.add_argument("--no-mpc", action="store_true")
    arguments, ratios = parser.parse_args(), []
    print(
        "| Plant | Log | Best PI | MPC | `fit` | Ratio to PI | Its linear law | Cones used | Offset |", end=""
    )
    print(" Better | Worse than log | Interval holds | Wall s |")
    for name in arguments.only:
        plant = PLANTS[name]
        trials = [
            trial(plant, seed, arguments.dither, not arguments.no_mpc) for seed in range(arguments.logs)
        ]
        total = {key: sum(own[key] for own in trials) for key in trials[0]}
        mean, (pi_cost, pi_move) = (
            {key: value / len(trials) for key, value in total.items()},
            plant.best_pi()[0],
        )
        ratios.append([mean["cost"] / pi_cost, mean["cost"] / mean["mpc"]])
        print(
            f"| {name} | {mean['log']:.3f} | {pi_cost:.3f} ({100 * pi_move:.1f}) | {mean['mpc']:.3f} "
            f"| {mean['cost']:.3f} ({100 * mean['move']:.1f}) | {ratios[-1][0]:.2f} | {mean['linear']:.3f} "
            f"| {total['cones']} | {mean['offset']:.2f} | {total['better']} | {total['worse']} "
            f"| {total['holds']} of {total['decided']} | {mean['seconds']:.1f} |",
            flush=True,
        )
    print(
        "Geometric means: {:.2f} of the best PI, {:.2f} of MPC".format(*np.exp(np.log(ratios).mean(axis=0)))
    )


if __name__ == "__main__":
    main()
