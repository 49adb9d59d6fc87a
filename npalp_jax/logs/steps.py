"""A table's rows as steps in order of time: their rewards and flags, and where their episodes end."""

import functools
import math

import numpy as np

from npalp_jax.errors import InputError
from npalp_jax.logs import endings
from npalp_jax.logs.formulas import Columns, compute
from npalp_jax.logs.options import Options, option
from npalp_jax.logs.ordering import Order
from npalp_jax.logs.roles import INVERTED, MAYBE_INVERTED, Formula, Roles, matches
from npalp_jax.logs.rows import EVERY_ROW, Rows, indices, pick
from npalp_jax.logs.table import Table


class Steps:
    """Every mask has one entry per row, in order of time."""

    def __init__(self, table: Table, roles: Roles, options: Options, order: Order) -> None:
        self.table, self.roles, self.options, self.order = table, roles, options, order
        self.size = len(order.ends)
        self.formulas: list[Columns] = []
        self.closing = self._closing_rows()

    def in_table(self, places: Rows) -> Rows:
        """Turn places in the order of time into the table's rows."""
        return places if isinstance(self.order.rows, slice) else pick(self.order.rows, places)

    def _closing_rows(self) -> np.ndarray | None:
        """Mark the rows that hold an episode's last state, with no action or reward."""
        roles, closing = self.roles, np.ones(len(self.table), bool)
        if (last := self._last_rows_of_rlds()) is not None:
            return last
        has_rewards = isinstance(roles.reward, str)
        for name in [str(roles.reward)] * has_rewards + roles.action:
            if self.table.is_finite(name):
                return None
            closing &= np.isnan(self.table.numbers(name)).reshape(len(closing), -1).all(axis=1)
        closing = closing[self.order.rows]
        # Anywhere but between an episode's steps and its end, they are bad cells.
        if self.order.ids is not None or not has_rewards:
            closing[:-1] &= self.order.ends[:-1]
        elif closing.any():
            state = self.table.gather(roles.state, self.order.rows).reshape(self.size, -1)
            closing &= (
                np.isfinite(state).all(axis=1) & ~np.r_[closing[1:], False] & ~np.r_[False, closing[:-1]]
            )
        return closing if closing.any() else None

    def _last_rows_of_rlds(self) -> np.ndarray | None:
        """In RLDS, the row that `is_last` has a real observation, and padding for an action and a reward."""
        roles, rows = self.roles, self.order.rows
        names = [name for name in roles.last if matches("is_?last", name)]
        if (
            not names
            or roles.next_state
            or not any(matches("is_.*", str(n)) for n in (roles.first, roles.terminal))
        ):
            return None
        last = self.table.scalars(names[0])[rows] == 1
        if isinstance(roles.reward, str):
            paid = np.nan_to_num(self.table.scalars(roles.reward)[rows]) != 0
            if paid[last].any() and not paid[np.roll(last, 1)].any():
                raise InputError(
                    f"some {names[0]!r} rows have a reward, and no first row has. If each reward is for "
                    f"the step before, pass {option('reward', 'next_' + roles.reward)}; if not, pass "
                    f"{option('reward', '1 * ' + roles.reward)}"
                )
        return last

    def column(self, source: str | Formula, role: str, ends: np.ndarray) -> np.ndarray:
        if isinstance(source, str):
            return self.table.scalars(source)[self.order.rows]
        goes_on = ~(ends | self.order.gaps)
        self.formulas.append(Columns(self.table, indices(self.order.rows, len(self.table)), goes_on))
        return compute(source, self.formulas[-1], role)

    def _flag(self, source: str | Formula | None, role: str, ends: np.ndarray) -> np.ndarray:
        if source is None:
            return np.zeros(self.size, bool)
        values = self.column(source, role, ends)
        if values.dtype != bool:
            bad = (values != 0) & (values != 1) & np.isfinite(values)
            if bad.any():
                row = indices(self.order.rows, len(self.table))[bad.argmax()]
                self.table.reject(row, str(source), f"must be true or false, but is {values[bad.argmax()]:g}")
        if isinstance(source, str) and matches(INVERTED, source):
            flags = values == 0
            self.table.assumptions.append(f"{source!r} is false where an episode ends")
        else:
            flags = values.copy() if values.dtype == bool else values == 1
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

    def ending(self, ends: np.ndarray, flags: np.ndarray) -> np.ndarray:
        """End episodes at the flagged steps too, or at the closing rows that follow them."""
        if self.closing is not None:
            flags = flags & ~np.roll(self.closing, -1)
        return ends | flags

    def marks(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
        ends = self.ending(ends, flagged)
        if roles.next_state and order.ids is None and order.known:
            ends = self.ending(ends, self._broken_chains(ends))

        if limit:
            at_limit = self._at_time_limit(limit, ends, terminal)
            ends, flagged = self.ending(ends, at_limit), flagged | at_limit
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
        rows = self.in_table(places)
        state = self.table.gather(self.roles.state, rows)
        if not self.roles.next_state:
            return state, np.roll(state, -1, axis=0)
        return state, self.logged_successors(rows, np.ones(1, bool), state.shape)

    def _episodes(self, ends: np.ndarray, flag: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """Return each episode's length and whether it ends with this flag, unless episodes are unknown."""
        if self.order.known:
            last, lengths = endings.lengths_of(ends, self.closing)
            return lengths, flag[last]
        if self.order.ids is None:
            return None
        episode = np.unique(self.order.ids, return_inverse=True)[1]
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
        return terminal & np.isin(order.ids, np.unique(order.ids)[episodes[0] == limit])

    def _ask_if_unclear(self, terminal: np.ndarray, timeout: np.ndarray, ends: np.ndarray) -> None:
        roles, limit, name = self.roles, self.options.time_limit, self.roles.terminal
        if name is None and self.options.terminal is None:
            for column in filter(functools.partial(matches, MAYBE_INVERTED), roles.unused):
                if self.table.peek(column) is not None:
                    endings.ask_about_mask(column, self.table.cells(column))
            # A plant's record is cut by its clock or its units, and not by what the plant does.
            is_record = self.order.clock and self.order.clock.is_dated and not (roles.episode or roles.last)
            if not is_record and (episodes := self._episodes(ends, timeout)):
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

    def automatic_resets(self, reward: np.ndarray, flagged: np.ndarray, moving: np.ndarray) -> np.ndarray:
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

    def logged_successors(self, rows: Rows, unused: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        next_state = self.table.gather(self.roles.next_state, rows)
        if next_state.shape[1:] != shape[1:] and unused.all() and np.isnan(next_state).all():
            return np.full(shape, np.nan)
        if next_state.size != math.prod(shape):
            raise InputError(
                f"a state has shape {shape[1:]}, but a next state has {next_state.shape[1:]}: "
                f"name their columns with {option('state')} and {option('next_state')}"
            )
        return next_state.reshape(shape)
