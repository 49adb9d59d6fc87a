"""Which column is what: by the user's options, and else by the usual names."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs.options import Computed, Names, Options, listed, option
from npalp_jax.logs.table import Table, in_numbered_order, simplified

# Patterns for whole `simplified` names.
STATE = r"state.*|obs(?!t).*"
ACTION = r"action.*|acts?(_\d+)?"
SINGLE = {
    "reward": r"(next_)?(rewards?|rews?)",
    "terminal": r"(next_|is_?)?(terminals?|terminateds?|terminations?)",
    "done": r"(next_|is_?)?dones?",
    "not_terminal": r"(is_)?(not?|non)_?(terminals?|terminateds?)|continues?|continuations?",
    "not_done": r"(is_)?(not?|non)_?dones?",
    "timeout": r"(next_|is_?|(infos?_)?time_?limit_)?(time_?outs?|truncateds?|truncations?|trunc)",
    "last": r"episode_?(terminals?|ends?|dones?)|is_?last",
    "first": r"episode_?starts?|is_?first|new_?episode",
}
INVERTED = f"{SINGLE['not_terminal']}|{SINGLE['not_done']}"
MAYBE_INVERTED = r"masks?|discounts?|alive|is_alive|cont"  # 0 at a terminal, in some libraries
NUMBERED = r"(_?(ids?|idx|index|number|num|no|nr))?"
EPISODE = rf"(episodes?|eps?|traj|trajectory|rollout|run|trial){NUMBERED}"
OTHER_EPISODE = r"episode(?!.*(return|rew|len|step|time|start|end|termina|done|score|success|duration)).*"
STREAM = rf"(env|environment|agent|worker){NUMBERED}|seed"  # tells episodes with one id apart
CLOCKS = (
    rf"((episode|time)_?)?(steps?|transition|frame){NUMBERED}",
    r"(time|time_?stamps?|date_?time)(_(s|sec|seconds|ms|us|ns|min|h|utc))?",
    r"t(_(s|sec|ms))?",
)
BOOKKEEPING = r"(.*_)?(ids?|idx|index|row|rows|timestamps?|stamp|time|date|datetime|steps?|timestep|uuid)"
COMPANIONS = ("presence", "valid", "quality", "status")  # say whether the cell beside them is good
NOT_STATE = (
    rf"{BOOKKEEPING}|state_(in|out)_\d+|(state|obs|observation|sequence)_(number|num|no|nr|count)|step_type"
    r"|.*_(presence|masks?|valid|quality)(_\d+)?|(state|obs|observation)s?_(space|spec|shape|dim)"
    r"|possible_actions?|.*(log_?p|log_?probs?|logits?|probs?|probability)"
)
NOT_FIELD = (
    r"ids?|uuid|time|timestamps?|date|datetime|(log_?)?probs?|logp|logits?"  # of a nested state or action
)
STATE_VALUE = r"(state_?)?values?|discounts?"  # the state only if no other column is
NOT_SENSOR = rf"{BOOKKEEPING}|unnamed.*|column_\d+|index_level_\d+"
NOT_ACTION = r".*(prob|logp|logit|dist_inputs|mask|space|time|stamp).*"
ACTION_ALIAS = r"action_?(ids?|idx|index|number|count|names?|labels?|values?)"  # the action only if alone


@dataclasses.dataclass(frozen=True)
class Formula:
    """A column that is computed from the others."""

    source: str | Callable[[Mapping[str, np.ndarray]], Any]

    def __str__(self) -> str:
        return self.source if isinstance(self.source, str) else "a function"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Roles:
    state: list[str]
    action: list[str]
    next_state: list[str]
    reward: str | Formula
    terminal: str | Formula | None
    timeout: str | Formula | None
    episode: list[str]
    last: list[str]  # flags on an episode's last row
    first: str | None  # a flag on its first
    clocks: list[str]  # columns that may give the order of the rows, best first
    unused: list[str]

    @property
    def terminal_is_done(self) -> bool:
        """Gym's `done` is also set at a time limit."""
        return isinstance(self.terminal, str) and matches(".*dones?", self.terminal)

    def columns(self) -> list[str]:
        single = self.reward, self.terminal, self.timeout, self.first
        several = *self.state, *self.action, *self.next_state, *self.episode, *self.last
        return [*several, *(name for name in single if isinstance(name, str))]


def matches(pattern: str, name: str) -> bool:
    return re.fullmatch(pattern, simplified(name)) is not None


def is_usual(name: str) -> bool:
    return matches("|".join([STATE, ACTION, EPISODE, *SINGLE.values(), *CLOCKS[:2]]), name)


def assign(table: Table, options: Options) -> Roles:
    """Give the columns their roles, or ask for every option that is missing."""

    def chosen(role: str) -> list[str]:
        names: Names | None = getattr(options, role)
        return table.declared.get(role, []) if names is None else table.select(listed(names), option(role))

    state, action, next_state, episode = map(chosen, ("state", "action", "next_state", "episode"))
    reward, terminal, timeout = (
        _column_or_formula(table, given) for given in (options.reward, options.terminal, options.timeout)
    )
    has_time = options.time is not None and options.time is not False
    clocks = table.select([str(options.time)], option("time"))[:1] if has_time else []
    taken = {*state, *action, *next_state, *episode, reward, terminal, timeout, *clocks}
    free = [name for name in table.names if name not in taken]

    def named(pattern: str) -> list[str]:
        return [name for name in free if matches(pattern, name)]

    def single(kind: str, role: str) -> str | None:
        found = named(SINGLE[kind])
        if len(found) > 1:
            raise InputError(f"{found[0]!r} and {found[1]!r} could both be the {role}: pass {option(role)}")
        return found[0] if found else None

    reward = reward or single("reward", "reward")
    timeout = timeout or single("timeout", "timeout")
    if options.terminal is None:
        kinds = "terminal", "not_terminal", "done", "not_done"
        terminal = next(filter(None, (single(kind, "terminal") for kind in kinds)), None)
    # A flag that was passed over still ends its episode.
    ends = named("|".join([INVERTED, *(SINGLE[kind] for kind in ("terminal", "done", "timeout", "last"))]))
    last = [name for name in ends if name not in (terminal, timeout)]
    first = single("first", "episode")
    if options.episode is None:
        episode = (named(EPISODE) or named(OTHER_EPISODE)[:1]) + named(STREAM)
    if options.time is None:
        clocks = [name for pattern in CLOCKS for name in named(pattern)]
    action = action or _usual_action(named(ACTION))
    used = {*action, *episode, *ends, *clocks, reward, first}
    free = [name for name in free if name not in used]
    state = state or usual_state(free)

    if not (state and action and reward):
        raise InputError(_asking(table, free, state, action, reward))
    if table.declared and not next_state:
        twins = [table.find(f"next_{name}") for name in state]
        next_state = [name for name in twins if name] if all(twins) else []
    next_state = next_state or _successors(state, free, table)
    chosen_columns = {*map(table.base, state), *map(table.base, next_state)}
    return Roles(
        state=state,
        action=action,
        next_state=next_state,
        reward=reward,
        terminal=terminal,
        timeout=timeout,
        episode=episode,
        last=last,
        first=first,
        clocks=clocks,
        unused=[name for name in free if name not in chosen_columns],
    )


def usual_state(names: list[str]) -> list[str]:
    """Return the columns named as states, or else those that have a next_ twin."""
    has_grid = any(matches(r"(.*_)?col(umn)?s?", name) for name in names)  # then a row is a place
    present = [
        name
        for name in names
        if not _is_next(name)
        and (not _describes(NOT_STATE, name) or (has_grid and matches(".*_rows?", name)))
    ]
    found = [name for name in present if matches(STATE, name)]
    found = [name for name in found if not matches(STATE_VALUE, name)] or found
    if len({simplified(name)[0] for name in found}) > 1:
        raise InputError(f"there are both state and observation columns: choose with {option('state')}")
    twins = {_twin_key(name) for name in names if _is_next(name)}
    named = set(found)
    found = [name for name in present if name in named or _twin_key(name) in twins]
    found = [name for name in found if not (named and matches(STATE_VALUE, name))] or found
    return _distinct(in_numbered_order(found), "state")


def _describes(pattern: str, name: str) -> bool:
    """Tell whether a column only describes a state or an action. Few nested fields do."""
    group, dot, field = name.partition(".")
    if dot and matches("states?|obs|observations?|actions?", group):
        return matches(rf"{NOT_FIELD}|.*_presence", field)
    return matches(pattern, name)


def _usual_action(names: list[str]) -> list[str]:
    names = [name for name in names if not _describes(NOT_ACTION, name) and not _is_next(name)]
    proper = [name for name in names if not matches(ACTION_ALIAS, name)]
    if any(matches("actions?", name) for name in names):  # then action_mean and the like describe it
        proper = [name for name in names if matches(r"actions?(_\d+)?", name)]
    return _distinct(in_numbered_order(proper or names[:1]), "action")


def _distinct(names: list[str], role: str) -> list[str]:
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(_twin_key(name), name)) != name:
            raise InputError(f"{other!r} and {name!r} could both be the {role}: pass {option(role)}")
    return names


def _column_or_formula(table: Table, given: Computed | bool | None) -> str | Formula | None:
    if given is None or given is False:
        return None
    if isinstance(given, int) and given is not True:
        return table.select([str(given)], "a reward or a flag")[0]
    if not isinstance(given, str):
        if not callable(given):
            raise InputError(f"{given!r} is neither a column's name, a formula nor a function")
        return Formula(given)
    if given.isdecimal() and table.names[0] == "column 0":  # no header, so a position and not a constant
        return table.select([given], "a reward or a flag")[0]
    # '-cost' is a formula, although it is spelled like the column 'cost'.
    exact = [name for name in table.names if name.casefold() == given.strip().casefold()]
    column = table.find(given) if exact or re.fullmatch(r"[\w ]+", given) else None
    return column or Formula(given)


def _words(name: str) -> list[str]:
    return re.sub(r"^new_?(?=state|obs)|^next(?=state|obs)", "next_", simplified(name)).split("_")


def _is_next(name: str) -> bool:
    return "next" in _words(name)


def _twin_key(name: str) -> str:
    """Spell a column and its successor's alike: obs_0 and next_observation_0 give the same key."""
    key = "_".join(word for word in _words(name) if word != "next")
    return re.sub(r"^action(s(?![a-z]))?", "action", re.sub(r"^(states?|observations?|obs)", "state", key))


def _successors(state: list[str], free: list[str], table: Table) -> list[str]:
    following = _distinct([name for name in free if _is_next(name)], "next_state")
    twins = {_twin_key(name): name for name in following}
    found = []
    for name in state:
        base = table.base(name)
        twin = twins.get(_twin_key(base))
        found.append(twin and twin + name[len(base) :])
    if all(found):
        return [name for name in found if name]
    if any(found):
        lone = state[found.index(None)]
        raise InputError(f"{lone!r} has no next_ column, but others do: pass {option('next_state')}")
    return in_numbered_order([name for name in following if matches(STATE, _twin_key(name))])


def _asking(table: Table, free: list[str], state: list[str], action: list[str], reward: object) -> str:
    wanted = []
    if not state:
        sensors = [name for name in free if not matches(NOT_SENSOR, name)][:12]
        hint = f", from among {', '.join(sensors)}" if sensors else ""
        wanted.append(f"the state's columns with {option('state')}{hint}")
    if not action:
        wanted.append(f"the action's with {option('action')}")
    if not reward:
        wanted.append(f"the reward, as a column or a formula of columns, with {option('reward')}")
    return f"the names do not say enough: give {'; '.join(wanted)}. {table.contents()}"
