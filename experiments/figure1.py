"""Figure 1 of Pazis and Parr (2011): all three panels, as a picture and a table.

The folder also keeps the runs, so the same command resumes after a kill.
"""

import argparse
import functools
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import npalp_jax as npalp
from experiments.paper import PSI, SCORES, npalp_trial, ralp_trial
from npalp_jax._util.storage import atomic_write

CROSS_VALIDATED_PSI = 1e4  # by `python -m experiments.cross_validation car`
RALP = {
    f"RALP, psi = {psi:,.0f}": functools.partial(ralp_trial, psi=psi) for psi in (PSI, CROSS_VALIDATED_PSI)
}
METHODS = list({"NP-ALP": npalp_trial, **RALP}.items())
# Each panel's title, how many of the methods it shows, and its setting with the full and the quick values.
PANELS = {
    "car": ("(a) Car on the hill", 3, "episodes", [50, 100, 200, 300, 500], [50, 150]),
    "pendulum": ("(b) Inverted pendulum", 2, "episodes", [10, 25, 50, 100, 200, 400], [10, 100]),
    "bicycle": (
        "(c) Bicycle balancing",
        1,
        "lipschitz",
        [1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0],
        [1e-4, 0.01, 1.0],
    ),
}
AXIS_NAMES = {
    "episodes": "Training episodes",
    "lipschitz": "Lipschitz constant",
    "return": "Total reward",
    "discounted_return": "Total discounted reward",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="4 runs at a few points, in place of 100 at all")
    parser.add_argument("--out", type=Path, help="the folder; by default figure1 or figure1-quick")
    arguments = parser.parse_args()
    seeds = 4 if arguments.quick else 100
    out = arguments.out or Path("figure1-quick" if arguments.quick else "figure1")

    figure, tables = Figure(figsize=(13, 4), layout="constrained"), []
    for axes, name in zip(figure.subplots(1, 3), PANELS, strict=True):
        title, methods, setting, full, quick = PANELS[name]
        for number, (method, trial) in enumerate(METHODS[:methods]):
            grid = {setting: quick if arguments.quick else full}
            runs = npalp.sweep(functools.partial(trial, name=name), seeds, grid, out=out / f"{name}-{number}")
            npalp.plot.sweep(runs, SCORES[name], label=method, axes=axes)
            table = runs.summary(SCORES[name]).rename(columns={setting: "value"})
            tables.append(pd.DataFrame({"domain": name, "method": method, "setting": setting, **table}))
            print(tables[-1].to_string(index=False), "\n", flush=True)
        axes.set(title=title, xlabel=AXIS_NAMES[setting], ylabel=AXIS_NAMES[SCORES[name]])
        axes.grid(alpha=0.3)
        if name == "car":
            axes.legend(loc="lower right", bbox_to_anchor=(1, 0.1))  # clear of all three lines
    figure.suptitle(f"Means and 95 % intervals over {seeds} runs")
    npalp.plot.save(figure, out / "figure1.png")
    with atomic_write(out / "figure1.csv") as file:
        pd.concat(tables).to_csv(file, index=False, float_format="%.6g")
    print(f"Wrote {out / 'figure1.png'} and {out / 'figure1.csv'}")


if __name__ == "__main__":
    main()
