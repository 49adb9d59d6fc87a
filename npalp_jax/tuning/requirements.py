"""What a user asks of a controller beyond the reward: limits, a price on moves, and conditions to avoid."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from npalp_jax._util.arrays import as_array, as_float
from npalp_jax.data.transitions import Transitions, component_names
from npalp_jax.errors import InputError
from npalp_jax.logs.conditions import Margin, columns_named, margin_of
from npalp_jax.logs.options import listed, option
from npalp_jax.model.plant.record import Record
from npalp_jax.policy.law import Limits

SATURATED = 3  # rows at an input's least or greatest value that show it to be a limit
HEADROOM = 0.5  # of the logged range, that a default bound adds where the log shows no limit
ROUND_LIMITS = np.array([-1.0, 0.0, 1.0, 100.0])  # which a default bound does not cross unless the log does


@dataclasses.dataclass(frozen=True, kw_only=True)
class Requirements:
    """Checked, and by place. An array has an entry for each input, with NaN where none was given."""

    state_names: Sequence[str]
    action_names: Sequence[str]
    bounds: np.ndarray  # [m, 2]
    max_move: np.ndarray
    move_price: np.ndarray
    setpoints: tuple[int, ...] | None
    disturbances: tuple[int, ...] | None
    avoid: tuple[str, ...]

    @classmethod
    def of(cls, log: Transitions, given: Mapping[str, Any]) -> "Requirements":
        states = log.notes.state_names or component_names("state", log.state.shape[1:])
        actions = log.notes.action_names or component_names("action", log.action.shape[1:])
        bounds = _per_input(given.get("bounds"), actions, "bounds", (2,))
        if (bounds[:, 0] >= bounds[:, 1]).any():
            raise InputError(f"{option('bounds')} need a low below the high, not {given['bounds']!r}")
        max_move, move_price = (
            _per_input(given.get(name), actions, name, ()) for name in ("max_move", "move_price")
        )
        if (max_move <= 0).any() or (move_price < 0).any() or np.isinf(move_price).any():
            raise InputError(f"{option('max_move')} must be above 0, and {option('move_price')} 0 or more")
        setpoints, disturbances = (
            None if given.get(role) is None else tuple(columns_named(states, listed(given[role]), role))
            for role in ("setpoints", "disturbances")
        )
        avoid = () if given.get("avoid") is None else given["avoid"]
        avoid = tuple(avoid) if isinstance(avoid, list | tuple) else (avoid,)
        if not all(isinstance(text, str) for text in avoid):
            raise InputError(f"{option('avoid')} takes formulas such as 'temp > 77', not {given['avoid']!r}")
        requirements = cls(
            state_names=states,
            action_names=actions,
            bounds=bounds,
            max_move=max_move,
            move_price=move_price,
            setpoints=setpoints,
            disturbances=disturbances,
            avoid=avoid,
        )
        for margin in requirements.margins:
            jax.eval_shape(margin, as_float(np.zeros((2, len(states)))))
        return requirements

    def as_keywords(self) -> dict[str, Any]:
        """Return what was given, as keywords of `fit` that JSON can hold."""
        given: dict[str, Any] = {"avoid": list(self.avoid) or None}
        for role, columns in (("setpoints", self.setpoints), ("disturbances", self.disturbances)):
            given[role] = None if columns is None else list(columns)
        for role in ("bounds", "max_move", "move_price"):
            entries = enumerate(getattr(self, role))
            given[role] = {
                str(place): own.tolist() for place, own in entries if not np.isnan(own).all()
            } or None
        return {role: value for role, value in given.items() if value is not None}

    @property
    def need_a_law(self) -> bool:
        """Whether any of them is about continuous inputs or a plant's columns."""
        numbers = np.c_[self.bounds, self.max_move, self.move_price]
        return bool(not np.isnan(numbers).all() or self.setpoints or self.disturbances)

    @functools.cached_property
    def margins(self) -> list[Margin]:
        return [margin_of(text, self.state_names) for text in self.avoid]

    def limits(self, record: Record) -> Limits:
        """Fill in the bounds that were not given, and round all inwards, so that float32 cannot break one."""
        action = record.action
        ends, span = np.stack([action.min(axis=0), action.max(axis=0)]), np.ptp(action, axis=0)
        room = HEADROOM * span * ((action == ends[:, None]).sum(axis=1) < SATURATED)
        marks = ROUND_LIMITS[:, None]
        low = np.maximum(ends[0] - room[0], np.where(marks <= ends[0], marks, -np.inf).max(axis=0))
        high = np.minimum(ends[1] + room[1], np.where(marks >= ends[1], marks, np.inf).min(axis=0))
        low, high = np.where(np.isnan(self.bounds.T), [low, high], self.bounds.T)
        if (low > high).any():
            raise InputError(f"{option('bounds')} leave no room for an input: give both its low and its high")
        rounding = 2 * np.spacing(np.float32(abs(ends).max(axis=0) + span)).astype(float)
        max_move = np.where(
            np.isnan(self.max_move), np.inf, np.maximum(self.max_move - rounding, self.max_move / 2)
        )
        return Limits(low=-_rounded_down(-low), high=_rounded_down(high), max_move=max_move)


def _rounded_down(values: np.ndarray) -> np.ndarray:
    single = values.astype(np.float32)
    return np.where(single > values, np.nextafter(single, np.float32(-np.inf)), single).astype(float)


def _per_input(given: Any, names: Sequence[str], purpose: str, shape: tuple[int, ...]) -> np.ndarray:
    """Take one entry for all inputs, one for each, or a mapping from their names."""
    result = np.full((len(names), *shape), np.nan)
    if given is None:
        return result
    for name, value in given.items() if isinstance(given, Mapping) else [("*", given)]:
        places, value = (
            columns_named(names, [str(name)], purpose),
            np.asarray(as_array(value, purpose), float),
        )
        if value.shape not in (shape, (len(places), *shape)):
            kind = "a low and a high" if shape else "a number"
            raise InputError(f"{option(purpose)} takes {kind} for all inputs or for each, not {given!r}")
        result[places] = value
    return result
