"""What a user can tell `read` about a log."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from npalp_jax.errors import InputError

Names: TypeAlias = str | int | Sequence[str | int]
Computed: TypeAlias = str | int | Callable[[Mapping[str, np.ndarray]], Any]
FUNCTION = [None]  # in JSON


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `read` and `inspect`. docs/logs.md describes them."""

    state: Names | None = None
    action: Names | None = None
    next_state: Names | None = None
    reward: Computed | None = None
    terminal: Computed | Literal[False] | None = None
    timeout: Computed | None = None
    episode: Names | None = None
    time: str | int | Literal[False] | None = None
    day_first: bool | None = None
    time_axis: int | None = None
    time_limit: int | None = None
    angles: Names | Mapping[str, float] = ()
    jumps: Literal["drop", "keep"] | None = None
    sheet: str | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8"

    @property
    def by_position(self) -> bool:
        """Tell whether the state's columns are given by number, so that the log needs no header."""
        return self.state is not None and all(name.isdecimal() for name in listed(self.state))


def as_json(options: Options) -> str:
    """Spell the options that were given. A function is code, and only leaves its mark."""
    fields = dataclasses.fields(options)
    given = {f.name: value for f in fields if (value := getattr(options, f.name)) is not f.default}
    for name in given.keys() & {"state", "action", "next_state", "episode"}:
        given[name] = listed(given[name])
    if angles := given.pop("angles", None):
        given["angles"] = {str(name): float(period) for name, period in periods_of(angles).items()}
    return json.dumps(given, default=lambda value: FUNCTION if callable(value) else value.tolist())


def periods_of(angles: Names | Mapping[str, float]) -> Mapping[str, float]:
    return angles if isinstance(angles, Mapping) else dict.fromkeys(listed(angles), math.tau)


def checked_options(given: Mapping[str, Any]) -> Options:
    given = {name: value for name, value in given.items() if value is not None}
    if (like := given.pop("like", None)) is not None:
        if not hasattr(getattr(like, "notes", None), "reading"):
            raise InputError(f"{option('like')} must be a policy or transitions, not {type(like).__name__}")
        given = json.loads(like.notes.reading) | given
    for name, value in given.items():
        if isinstance(value, list) and value == FUNCTION:
            raise InputError(f"the {name} was a function, which no policy keeps: pass {option(name)} again")
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(set(given) - set(known)):
        raise InputError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}, like")
    options = Options(**given)
    limit = options.time_limit
    if limit is not None and (not isinstance(limit, int | np.integer) or limit < 0):
        raise InputError(f"{option('time_limit')} must be a whole number of steps, not {limit!r}")
    if options.decimal not in (None, ".", ","):
        raise InputError(f"{option('decimal')} must be '.' or ',', not {options.decimal!r}")
    if options.jumps not in (None, "drop", "keep"):
        raise InputError(f"{option('jumps')} must be 'drop' or 'keep', not {options.jumps!r}")
    if options.day_first not in (None, True, False):
        raise InputError(f"{option('day_first')} must be True or False, not {options.day_first!r}")
    if not isinstance(options.sheet, str | None):
        raise InputError(f"{option('sheet')} must be a sheet's name, not {options.sheet!r}")
    separator = options.separator
    if separator is not None and (len(separator) != 1 or not separator.isascii() or separator in '\r\n"'):
        raise InputError(f"{option('separator')} must be one character, not {separator!r}")
    return options


def option(name: str, example: Any = "") -> str:
    """Spell an option for a message, as the library and as the command take it."""
    flag = "--" + name.replace("_", "-")
    if example == "":
        return f"{name}= ({flag})"
    if name == "day_first":
        return f"{name}={example} ({flag if example else '--month-first'})"
    word = ",".join(map(str, example)) if isinstance(example, list) else str(example)
    return f"{name}={example!r} ({flag} {word if word.replace('_', '').isalnum() else repr(word)})"


def listed(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | int | np.integer) else [str(name) for name in names]
