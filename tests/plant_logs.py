"""A heated tank's log, and the transitions that truly happened in it."""

import numpy as np
import pandas as pd

import npalp_jax as npalp

TANK = {"state": ["temp", "inflow"], "action": "heater", "reward": "-abs(next_temp - 60)"}


def tank(rows=600, seed=0, start="2025-03-12 20:00", every="min"):
    random, temperature, table = np.random.default_rng(seed), 55.0, []
    for time in pd.date_range(start, periods=rows, freq=every):
        heater, inflow = str(random.choice(["on", "off"])), round(random.uniform(0.9, 1.1), 4)
        table.append({"Time": time, "Temp": round(temperature, 4), "Inflow": inflow, "Heater": heater})
        temperature += 8 * (heater == "on") - 0.1 * inflow * (temperature - 20)
    return pd.DataFrame(table)


def true_steps(table, missing=()):
    """Return the steps of a clean table, without those that touch the `missing` rows."""
    rows = list(zip(table.Temp, table.Inflow, table.Heater, strict=True))
    return [
        (*rows[row], *rows[row + 1][:2]) for row in range(len(rows) - 1) if not {row, row + 1} & set(missing)
    ]


def read_steps(source, **options):
    data = npalp.read(source, **TANK | options)
    labels = [data.notes.action_labels[action].lower() for action in data.action]
    return list(zip(*data.state.T.tolist(), labels, *data.next_state.T.tolist(), strict=True))


def spelled(table, form):
    return table.assign(Time=table.Time.dt.strftime(form))
