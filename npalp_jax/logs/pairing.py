"""From named columns to transitions: the one step that every format shares."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import numpy as np

from npalp_jax.data.transitions import Notes, Transitions
from npalp_jax.errors import InputError
from npalp_jax.logs import endings
from npalp_jax.logs.formulas import Columns, compute
from npalp_jax.logs.options import Options, listed, option
from npalp_jax.logs.ordering import arrange
from npalp_jax.logs.roles import Formula, assign, matches
from npalp_jax.logs.rows import EVERY_ROW, Rows, all_but, following, indices, pick
from npalp_jax.logs.table import Table, simplified


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reading:
    """Transitions, and how they were made."""

    data: Transitions
    table: Table
    rows: Rows  # each transition's row in the table
    # By row, in order of time, so that a return counts the reward of a last row with no successor.
    rewards: np.ndarray
    is_step: np.ndarray
    ends: np.ndarray | None  # None if the order is unknown
    ids: np.ndarray | None
    columns: dict[str, list[str]]  # by role
    ignored: list[str]
    dropped: dict[str, int]  # by cause


def pair(table: Table, options: Options) -> Reading:
    return _Pairing(table, options).reading()


class _Pairing:
    """Every mask has one entry per row, in order of time."""

    def __init__(self, table: Table, options: Options) -> None:
        self.table, self.options = table, options
        self.roles = roles = assign(table, options)
        table.load([*roles.columns(), *roles.clocks[:1]])
        self.labels = table.use_labels(roles.action[0]) if len(roles.action) == 1 else []
        self.order = arrange(table, roles, options)
        self.size = len(table)
        self.formulas: list[Columns] = []
        self.closing = self._closing_rows()

    def reading(self) -> Reading:
        table, roles, order = self.table, self.roles, self.order
        terminal, flagged, breaks = self._endings()
        ends = self._ending(breaks, terminal)
        steps = np.ones(self.size, bool) if self.closing is None else ~self.closing
        rewards = self._column(roles.reward, "reward", breaks)
        has_successor = steps if roles.next_state else ~(ends | order.gaps)
        resets = self._resets(rewards, flagged, has_successor & ~terminal)
        unusable = {"an automatic reset, and no transition": resets}
        if not roles.next_state:
            unusable["the last of a cut episode, so without a successor"] = ends & steps & ~terminal
            unusable[f"followed by a gap or a repeat in {order.clock!r}"] = order.gaps & ~ends & ~terminal
        if self.closing is not None:
            unusable["an episode's last state alone, used as a successor"] = self.closing
        dropped = np.flatnonzero(functools.reduce(np.logical_or, unusable.values()))
        if len(dropped) == self.size:
            by = f"; {option('episode')} is {roles.episode}" if roles.episode else ""
            raise InputError(f"no row has a successor, so the log holds no transition{by}")

        kept = all_but(dropped, self.size)
        rows, terminal, reward = self._in_table(kept), pick(terminal, kept), pick(rewards, kept)
        state = table.gather(roles.state, rows)
        if roles.next_state:
            next_state = self._logged_successors(rows, terminal, state.shape)
        else:
            next_state = table.gather(roles.state, self._in_table(following(kept, self.size)), ~terminal)
            alone = np.flatnonzero(~pick(has_successor, kept))  # terminal rows, which stand in for their own
            next_state[alone] = state[alone]
        if self.formulas:
            self._check_computed(indices(kept, self.size), reward)
        if isinstance(roles.reward, str) and not table.is_finite(roles.reward):
            table.require_finite([roles.reward], reward, rows)
        state_names = table.components(roles.state)
        data = Transitions(
            state=_owned(state),
            action=_owned(table.gather(roles.action, rows)),
            reward=_owned(reward),
            next_state=_owned(next_state),
            terminal=terminal,
            episode=_numbered(ends, dropped) if order.known else None,
            notes=Notes(
                state_names=tuple(state_names),
                action_names=tuple(table.components(roles.action)),
                action_labels=tuple(self.labels),
                angles=self._angles(state_names),
                dropped_rows=len(dropped),
            ),
        )
        return Reading(
            data=data,
            table=table,
            rows=rows,
            rewards=rewards,
            is_step=steps & (flagged | ~resets),
            ends=ends if order.known else None,
            ids=order.ids,
            columns=self._columns_by_role(),
            ignored=self._ignored(),
            dropped={why: count for why, mask in unusable.items() if (count := int(np.count_nonzero(mask)))},
        )

    def _in_table(self, places: Rows) -> Rows:
        """Turn places in the order of time into the table's rows."""
        return places if isinstance(self.order.rows, slice) else pick(self.order.rows, places)

    def _closing_rows(self) -> np.ndarray | None:
        """Mark the rows that hold an episode's last state, with no action or reward."""
        roles, closing = self.roles, np.ones(self.size, bool)
        has_rewards = isinstance(roles.reward, str)
        for name in [str(roles.reward)] * has_rewards + roles.action:
            if self.table.is_finite(name):
                return None
            closing &= np.isnan(self.table.numbers(name)).reshape(self.size, -1).all(axis=1)
        closing = closing[self.order.rows]
        if self.order.ids is not None or not has_rewards:
            closing[:-1] &= self.order.ends[:-1]  # anywhere else they are bad cells
        return closing if closing.any() else None

    def _column(self, source: str | Formula, role: str, ends: np.ndarray) -> np.ndarray:
        if isinstance(source, str):
            return self.table.scalars(source)[self.order.rows]
        goes_on = ~(ends | self.order.gaps)
        self.formulas.append(Columns(self.table, np.arange(self.size)[self.order.rows], goes_on))
        return compute(source, self.formulas[-1], role)

    def _flag(self, source: str | Formula | None, role: str, ends: np.ndarray) -> np.ndarray:
        if source is None:
            return np.zeros(self.size, bool)
        values = self._column(source, role, ends)
        flags = values == 1 if values.dtype != bool else values.copy()
        if values.dtype != bool and (bad := (values != 0) & ~flags).any():
            bad &= ~(np.isnan(values) & (self.closing is not None and self.closing))
            if bad.any():
                found = "empty or NaN" if np.isnan(value := values[bad.argmax()]) else f"{value:g}"
                row = np.arange(self.size)[self.order.rows][bad.argmax()]
                self.table.reject(row, str(source), f"must be true or false, but is {found}")
        if self.closing is not None and role != "start":
            # On a closing row, a flag is about the step that led there.
            if isinstance(source, str) or self._reads_only_states():
                flags[:-1] |= flags[1:] & self.closing[1:] & ~self.order.ends[:-1]
            flags &= ~self.closing
        return flags

    def _reads_only_states(self) -> bool:
        """Tell whether the latest formula reads only what a closing row holds."""
        seen = self.formulas[-1]
        return not (seen.used_next or {*seen.used} & {*self.roles.action, self.roles.reward})

    def _ending(self, ends: np.ndarray, flags: np.ndarray) -> np.ndarray:
        """End episodes at the flagged steps too, or at the closing rows that follow them."""
        if self.closing is not None:
            flags = flags & ~np.roll(self.closing, -1)
        return ends | flags

    def _endings(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Mark the terminal steps, the last steps by a flag, and the rows that the next does not follow."""
        roles, order, limit = self.roles, self.order, self.options.time_limit
        ends = order.ends.copy() if self.closing is None else order.ends | self.closing
        ends[-1] = True
        if roles.first:
            ends[:-1] |= self._flag(roles.first, "start", ends)[1:]
        is_computed = isinstance(roles.terminal, Formula)
        terminal = self._flag(None if is_computed else roles.terminal, "terminal", ends)
        flagged = timeout = self._flag(roles.timeout, "timeout", ends)
        for name in roles.last:
            last = self._flag(name, "end", ends)
            flagged = flagged | last
            if matches("episode_terminals", name):
                terminal &= last  # d3rlpy can flag the row before an episode's last one too
        flagged = flagged | terminal
        ends = self._ending(ends, flagged)
        if roles.next_state and order.ids is None and order.known:
            ends = self._ending(ends, self._broken_chains(ends))

        if limit:
            at_limit = self._at_time_limit(limit, ends, terminal)
            ends, flagged = self._ending(ends, at_limit), flagged | at_limit
            if roles.timeout is None:
                terminal &= ~at_limit
        if roles.terminal_is_done:
            terminal &= ~timeout
        if is_computed:
            terminal = self._flag(roles.terminal, "terminal", ends)
        else:
            self._ask_if_unclear(terminal, timeout, ends)
        return terminal, flagged, ends

    def _broken_chains(self, ends: np.ndarray) -> np.ndarray:
        """Mark the rows whose next state is not the next row's state. If most are, the rows are shuffled."""
        state, next_state = self._unchecked_states(EVERY_ROW)
        broken = np.r_[endings.differs(next_state[:-1], state[1:]), False] & ~ends
        self.order.known = bool(2 * np.count_nonzero(broken) <= np.count_nonzero(~ends))
        return broken

    def _unchecked_states(self, places: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return states, and the logged next states or else those of the next rows."""
        rows, nowhere = self._in_table(places), np.zeros(self.size, bool)[places]
        state = self.table.gather(self.roles.state, rows, nowhere)
        if not self.roles.next_state:
            return state, np.roll(state, -1, axis=0)
        return state, self._logged_successors(rows, ~nowhere, state.shape)

    def _episodes(self, ends: np.ndarray, flag: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each episode's length and whether it ends with this flag, unless episodes are unknown."""
        if self.order.known:
            last, lengths = endings.lengths_of(ends, self.closing)
            return lengths, flag[last]
        if self.order.ids is None:
            return None
        episode = np.unique(self.order.ids[self.order.rows], return_inverse=True)[1]
        return np.bincount(episode), np.bincount(episode, flag) > 0

    def _at_time_limit(self, limit: int, ends: np.ndarray, terminal: np.ndarray) -> np.ndarray:
        order, episodes = self.order, self._episodes(ends, terminal)
        if episodes is None:
            raise InputError(f"{option('time_limit')} counts steps, but the rows are shuffled")
        are_marked = self.roles.first or any(matches("ep.*", name) for name in self.roles.episode)
        if are_marked and (longest := episodes[0].max(initial=0)) > limit:
            raise InputError(f"{option('time_limit')} is {limit}, but an episode has {longest} steps")
        if order.known or order.ids is None:
            return endings.cut_every(limit, ends, self.closing)
        return terminal & np.isin(order.ids[order.rows], np.unique(order.ids)[episodes[0] == limit])

    def _ask_if_unclear(self, terminal: np.ndarray, timeout: np.ndarray, ends: np.ndarray) -> None:
        roles, limit, name = self.roles, self.options.time_limit, self.roles.terminal
        if name is None and self.options.terminal is None:
            if episodes := self._episodes(ends, timeout):
                endings.ask_about_terminals(*episodes, limit)
            self.table.assumptions.append("no column marks terminals, so no state is terminal")
        if not isinstance(name, str) or roles.timeout is not None or limit is not None:
            return
        # Gymnasium's word excludes time limits, and so does a terminal beside another flag for endings.
        if matches(".*terminat.*", name) or (roles.last and not roles.terminal_is_done):
            return
        if episodes := self._episodes(ends, terminal):
            endings.ask_about_time_limit(name, *episodes, roles.terminal_is_done)
        self.table.assumptions.append(f"{name!r} marks true terminals, and no time limit")

    def _resets(self, reward: np.ndarray, flagged: np.ndarray, moving: np.ndarray) -> np.ndarray:
        marks, first = np.zeros(self.size, bool), int(flagged.argmax())
        if self.table.is_paired or not self.order.known or not flagged[first] or first == self.size - 1:
            return marks
        # The first ending mostly rules resets out, at little cost.
        if self.roles.next_state:
            state, next_state = self._unchecked_states(slice(first, first + 2))
            is_possible = np.array_equal(next_state[0], state[1])
        else:
            is_possible = reward[first + 1] == 0
        if is_possible:
            marks[endings.resets(*self._unchecked_states(EVERY_ROW), reward, flagged, moving)] = True
        return marks

    def _logged_successors(self, rows: Rows, unused: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        next_state = self.table.gather(self.roles.next_state, rows, ~unused)
        if next_state.shape[1:] != shape[1:] and unused.all() and np.isnan(next_state).all():
            return np.full(shape, np.nan)
        if next_state.size != math.prod(shape):
            raise InputError(
                f"a state has shape {shape[1:]}, but a next state has {next_state.shape[1:]}: "
                f"name their columns with {option('state')} and {option('next_state')}"
            )
        return next_state.reshape(shape)

    def _check_computed(self, kept: np.ndarray, reward: np.ndarray) -> None:
        """A comparison would turn a bad cell into a plain false, so check what the formulas read."""
        for seen in self.formulas:
            for names, needed in ((seen.used, kept), (seen.used_next, kept[seen.has_successor[kept]] + 1)):
                for name in names:
                    if name not in self.roles.next_state and len(needed):
                        self.table.gather([name], self._in_table(needed))
        if isinstance(self.roles.reward, Formula) and not (finite := np.isfinite(reward)).all():
            bad, seen = int(finite.argmin()), self.formulas[-1]
            cause = ""
            if seen.used_next and not seen.has_successor[kept[bad]]:
                cause = ", since this terminal row has no next one: give it a reward of its own with where()"
            place = self.table.place(int(indices(self._in_table(kept), self.size)[bad]))
            raise InputError(f"{place}: the reward, {self.roles.reward}, is {reward[bad]}{cause}")

    def _angles(self, state_names: list[str]) -> tuple[tuple[int, float], ...]:
        given = self.options.angles
        periods = given if isinstance(given, Mapping) else dict.fromkeys(listed(given), math.tau)
        places = {simplified(name): place for place, name in enumerate(state_names)}
        angles = []
        for wanted, period in periods.items():
            for name in self.table.components(self.table.select([str(wanted)], option("angles"))):
                if simplified(name) not in places:
                    raise InputError(f"{name!r} is in {option('angles')}, but is no part of the state")
                angles.append((places[simplified(name)], period))
        return tuple(angles)

    def _ignored(self) -> list[str]:
        computed = [name for seen in self.formulas for name in (*seen.used, *seen.used_next, *seen.texts)]
        used = {
            self.table.base(name) for name in (*self.roles.columns(), *computed, self.order.clock) if name
        }
        return [name for name in self.table.names if name not in used]

    def _columns_by_role(self) -> dict[str, list[str]]:
        roles = self.roles
        single = {"reward": roles.reward, "terminal": roles.terminal, "timeout": roles.timeout}
        found = {
            "state": roles.state,
            "action": roles.action,
            "next_state": roles.next_state,
            **{role: [str(source)] for role, source in single.items() if source},
            "episode": [*roles.episode, *roles.last, *filter(None, [roles.first])],
            "time": list(filter(None, [self.order.clock])),
        }
        return {role: names for role, names in found.items() if names}


def _numbered(ends: np.ndarray, dropped: np.ndarray) -> np.ndarray:
    """Number the episodes of the rows that are kept, from 0."""
    last = np.flatnonzero(ends)
    kept = np.diff(last + 1 - np.searchsorted(dropped, last, "right"), prepend=0)
    return np.repeat(np.arange(np.count_nonzero(kept), dtype=np.int32), kept[kept > 0])


def _owned(array: np.ndarray) -> np.ndarray:
    """Copy what Arrow or the caller's data frame lent, and what is in a foreign byte order."""
    is_own = array.flags.writeable and array.dtype.isnative
    return array if is_own else array.astype(array.dtype.newbyteorder("="))
