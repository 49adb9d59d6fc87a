"""A plant, its log under a sluggish PI controller with dither, and its score.

An observation is the measurements, the controlled ones first, then their setpoints. The reward is minus the
mean scaled tracking error after the step. Every array leads with the lanes, which are independent runs.
"""

import itertools

import numpy as np

DISCOUNT = 0.95


def rk4(slope, x, seconds, parts=1):
    h = seconds / parts
    for _ in range(parts):
        a = slope(x)
        b = slope(x + h / 2 * a)
        c = slope(x + h / 2 * b)
        x = x + h / 6 * (a + 2 * b + 2 * c + slope(x + h * c))
    return x


class Plant:
    """Subclasses give `measure(x)` and `step(x, inputs, load)`, with the last `delay + 1` inputs in order."""

    delay = 0
    hold = 50  # mean steps between setpoint changes

    def run(self, control, random, lanes, steps):
        """Return the observations [lanes, steps + 1, d], the actions, and the true cost of each step."""
        count = len(self.scale)
        x = np.tile(np.array(self.start, float), (lanes, 1))
        inputs = [np.tile(np.array(self.rest, float), (lanes, 1))] * (self.delay + 1)

        def sense():
            return self.measure(x) + random.normal(size=(lanes, len(self.noise))) * self.noise

        measured, setpoint, load = sense(), random.uniform(*self.targets, (lanes, count)), np.zeros(lanes)
        observations, actions, costs = [], [], []
        for _ in range(steps):
            changes = random.random((lanes, 1)) < 1 / self.hold
            setpoint = np.where(changes, random.uniform(*self.targets, (lanes, count)), setpoint)
            load = 0.99 * load + 0.14 * random.normal(size=lanes)  # a slow disturbance of unit variance
            observations.append(np.c_[measured, setpoint])
            actions.append(np.clip(np.reshape(control(observations[-1]), (lanes, -1)), *self.limits))
            inputs = [*inputs[1:], actions[-1]]
            x = self.step(x, inputs, load)
            measured = sense()
            costs.append((abs(self.measure(x)[:, :count] - setpoint) / self.scale).mean(axis=1))
        observations.append(np.c_[measured, setpoint])
        return np.stack(observations, 1), np.stack(actions, 1), np.stack(costs, 1)

    def pi(self, gain, integral_gain, dither=0.0, random=None):
        """One PI loop for each input. Gains are shares of the input's range for a unit of scaled error."""
        count, span = len(self.scale), np.multiply(self.limits[1] - self.limits[0], self.sign)
        integral, wiggle = np.array(self.rest, float), 0.0

        def control(observation):
            nonlocal integral, wiggle
            error = (observation[:, -count:] - observation[:, :count]) / self.scale
            integral = np.clip(integral + integral_gain * error * span, *self.limits)
            if dither:
                wiggle = np.where(
                    random.random(error.shape) < 0.3, dither * random.choice([-1, 1], error.shape), wiggle
                )
            return integral + (gain * error + wiggle) * span

        return control

    def log(self, seed=0, steps=5000, dither=0.05):
        """Return one unbroken run, as the keyword arguments of `Transitions`."""
        random, count = np.random.default_rng(seed), len(self.scale)
        (seen,), (action,), _ = self.run(self.pi(*self.sluggish, dither, random), random, 1, steps)
        reward = -(abs(seen[1:, :count] - seen[:-1, -count:]) / self.scale).mean(axis=1)
        return {
            "state": seen[:-1],
            "action": action,
            "reward": reward,
            "next_state": seen[1:],
            "terminal": np.zeros(steps, bool),
        }

    def score(self, control, lanes=16, steps=400):
        """Return the mean cost of a step, and the mean move of an input as a share of its range."""
        _, actions, costs = self.run(control, np.random.default_rng(99), lanes, steps)
        return costs[:, 20:].mean(), abs(np.diff(actions, axis=1)).mean() / (self.limits[1] - self.limits[0])

    def best_pi(self):
        """Return the score and gains of the best PI controller on a grid, tuned on the true plant."""
        grid = itertools.product(
            (0.002, 0.004, 0.008, 0.015, 0.03, 0.06, 0.12, 0.25, 0.5, 1), (0.015, 0.03, 0.07, 0.15, 0.3, 0.6)
        )
        return min((self.score(self.pi(gain, gain * share)), gain, gain * share) for gain, share in grid)
