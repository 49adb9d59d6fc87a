"""The NumPy lines that release 0.1 gave its users."""

import json

import numpy as np


def load_act(path):
    file = dict(np.load(path))
    header = json.loads(str(file["header"]))
    norm = {"1": 1, "2": 2, "max": np.inf}[header["norm"]]
    weight = file.get("weight", np.ones(file["apex"].shape[1]))

    def act(state):
        x = np.asarray_chkfinite(state, float).ravel() - file.get("center", 0)
        for column, period in header["angles"]:
            radius = period / (2 * np.pi)
            turn = x[column] / radius
            x[column] = radius * np.sin(turn)
            x = np.append(x, radius * (1 - np.cos(turn)))
        point = x * weight if weight.ndim == 1 else x @ weight
        distance = np.linalg.norm(file["apex"] - point, norm, axis=1)
        return file["action"][np.argmax(file["height"] - file["slope"] * distance)]

    return act
