"""The plants. docs/plant-results.md tells which defaults were chosen on which."""

import numpy as np

from experiments.plants.plant import Plant, rk4


class Reactor(Plant):
    """A cooled stirred tank with PC-Gym's constants, and a feed whose temperature drifts."""

    start, rest, limits, sign = [0.877, 324.5], [300], (292.0, 302.0), [-1]
    targets, scale, noise, sluggish = (0.86, 0.92), [0.01], [0.0007, 0.05], (0.02, 0.01)

    def measure(self, x):
        return x

    def step(self, x, inputs, load):
        def slope(x):
            share, heat = x.T
            rate = 7.2e10 * np.exp(-8750 / heat) * share
            cooling = 5e4 / 23900 * (inputs[-1][:, 0] - heat)
            return np.stack([1 - share - rate, 350 + 0.7 * load - heat + 5e4 / 239 * rate + cooling], 1)

        return rk4(slope, x, 0.25, 3)


class Tanks(Plant):
    """Johansson's four tanks in their minimum-phase setting. Only the two lower levels are measured."""

    start, rest, limits, sign = [12.4, 12.7, 1.8, 1.4], [3, 3], (0.0, 6.0), [1, 1]
    targets, scale, noise, sluggish = (11, 14), [1, 1], [0.03, 0.03], (0.04, 0.004)

    def measure(self, x):
        return x[:, :2]

    def step(self, x, inputs, load):
        left, right = (inputs[-1] * [3.33, 3.35]).T

        def slope(x):
            out = np.sqrt(2 * 981 * np.maximum(x, 0)) * [0.071, 0.057, 0.071, 0.057]
            into = [out[:, 2] + 0.7 * left + 0.3 * load, out[:, 3] + 0.6 * right, 0.4 * right, 0.3 * left]
            return (np.stack(into, 1) - out) / [28, 32, 28, 32]

        return rk4(slope, x, 5)


class Heater(Plant):
    """A heater with a lagging sensor and three steps of dead time."""

    start, rest, limits, sign, delay, hold = [45, 45], [35], (0.0, 100.0), [1], 3, 80
    targets, scale, noise, sluggish = (35, 60), [5], [0.15], (0.05, 0.004)

    def measure(self, x):
        return x[:, 1:]

    def step(self, x, inputs, load):
        power = 23 + load + 0.65 * inputs[0][:, 0]
        return rk4(lambda x: np.stack([(power - x[:, 0]) / 140, (x[:, 0] - x[:, 1]) / 25], 1), x, 10)


class Blender(Plant):
    """A tank heated by steam with ten steps of dead time and a hidden lag. The draw-off is measured."""

    start, rest, limits, sign, delay, hold = [65, 50, 50, 41], [41, 50], (0.0, 100.0), [1, 1], 10, 80
    targets, scale, noise, sluggish = ([55, 45], [75, 55]), [5, 2], [0.15, 0.3, 0.3], (0.03, 0.002)

    def measure(self, x):
        return x[:, :3]

    def step(self, x, inputs, load):
        heat, level, draw, steam = x.T
        feed, steam = inputs[-1][:, 1], steam + 0.4 * (inputs[0][:, 0] - steam)
        heat = heat + (0.12 * steam - (0.002 * feed + 0.01) * (heat - 20)) * 100 / (50 + level)
        return np.stack([heat, np.clip(level + 0.1 * (feed - draw), 0, 100), 50 + 4 * load, steam], 1)


class Neutraliser(Plant):
    """A titration curve behind a lag: the gain is ten times as high at pH 7 as at either end."""

    start, rest, limits, sign, delay, hold = [0], [50], (0.0, 100.0), [1], 1, 100
    targets, scale, noise, sluggish = (4, 10), [0.5], [0.02], (0.012, 0.003)

    def measure(self, x):
        return 7 + np.arcsinh(x / 3)

    def step(self, x, inputs, load):
        return x + 0.2 * (inputs[0] - 50 + 0.7 * load[:, None] - x)


class Column(Plant):
    """Wood and Berry's distillation column, sampled each minute: two loops that work against each other."""

    start, rest, limits, sign, delay, hold = [0, 0, 0, 0], [0, 0], (-0.6, 0.6), [1, -1], 7, 100
    targets, scale, noise, sluggish = (-0.7, 0.7), [0.5, 0.5], [0.02, 0.02], (0.02, 0.002)

    def measure(self, x):
        return x[:, [0, 2]] + x[:, [1, 3]]

    def step(self, x, inputs, load):
        delayed = np.stack([inputs[-2][:, 0], inputs[-4][:, 1], inputs[0][:, 0], inputs[-4][:, 1]], 1)
        settled = delayed * [12.8, -18.9, 6.6, -19.4] + load[:, None] * [0.15, 0, 0.2, 0]
        return settled + (x - settled) * np.exp(-1 / np.array([16.7, 21, 10.9, 14.4]))


class Drum(Plant):
    """A boiler's drum: the level integrates the feed, and first moves the wrong way."""

    start, rest, limits, sign, delay, hold = [50, 0], [50], (0.0, 100.0), [1], 1, 100
    targets, scale, noise, sluggish = (44, 56), [2], [0.1], (0.03, 0.0005)

    def measure(self, x):
        return x[:, :1] - x[:, 1:]

    def step(self, x, inputs, load):
        surplus = inputs[0][:, 0] - 50 - 2 * load
        return np.stack([x[:, 0] + 0.03 * surplus, x[:, 1] + 0.25 * (0.16 * surplus - x[:, 1])], 1)


class Exchanger(Plant):
    """A heat exchanger behind an equal-percentage valve, with a measured inlet temperature."""

    start, rest, limits, sign, delay, hold = [50, 50, 20], [60], (0.0, 100.0), [1], 4, 80
    targets, scale, noise, sluggish = (32, 75), [4], [0.1, 0.1], (0.02, 0.002)

    def measure(self, x):
        return x[:, 1:]

    def step(self, x, inputs, load):
        wall, outlet, inlet = x.T
        wall = wall + 0.15 * (inlet + 100 * 20 ** (inputs[0][:, 0] / 100 - 1) - wall)
        return np.stack([wall, outlet + 0.4 * (wall - outlet), 20 + 2 * load], 1)


class Conveyor(Plant):
    """A weigh belt whose dead time of 20 steps is five times its lag."""

    start, rest, limits, sign, delay, hold = [10], [50], (0.0, 100.0), [1], 20, 150
    targets, scale, noise, sluggish = (7, 13), [1], [0.05], (0.005, 0.0006)

    def measure(self, x):
        return x

    def step(self, x, inputs, load):
        return x + 0.25 * (0.2 * inputs[0] + 0.2 * load[:, None] - x)


class Crane(Plant):
    """A lightly damped mass on a spring, of which only the position is measured."""

    start, rest, limits, sign, hold = [0, 0], [0], (-2.0, 2.0), [1], 80
    targets, scale, noise, sluggish = (-1, 1), [0.2], [0.01], (0.002, 0.001)

    def measure(self, x):
        return x[:, :1]

    def step(self, x, inputs, load):
        force = inputs[0][:, 0] + 0.05 * load
        return rk4(lambda x: np.stack([x[:, 1], force - x[:, 0] - 0.3 * x[:, 1]], 1), x, 0.4)


DEVELOPMENT = {
    "reactor": Reactor(),
    "tanks": Tanks(),
    "heater": Heater(),
    "blender": Blender(),
    "neutraliser": Neutraliser(),
    "column": Column(),
    "drum": Drum(),
}
HELD_OUT = {"exchanger": Exchanger(), "conveyor": Conveyor(), "crane": Crane()}
PLANTS = DEVELOPMENT | HELD_OUT
