"""From named columns to transitions: the one step that every format shares."""

import dataclasses
import functools

import numpy as np

from npalp_jax.data.transitions import Angles, Notes, Transitions
from npalp_jax.errors import InputError
from npalp_jax.logs import continuity
from npalp_jax.logs.bad_cells import BadCells
from npalp_jax.logs.lanes import lane_by_lane
from npalp_jax.logs.options import Options, as_json, option, periods_of
from npalp_jax.logs.ordering import arrange
from npalp_jax.logs.roles import Formula, Roles, assign
from npalp_jax.logs.rows import Rows, all_but, following, indices, pick
from npalp_jax.logs.steps import Steps
from npalp_jax.logs.table import Table, simplified

MOST_LONE_RESETS = 2  # where there are more, others will be too small to see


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
    roles = assign(table, options)
    if (flat := lane_by_lane(table, roles, options)) is not None:
        table, roles = flat, assign(flat, options)
    return _Pairing(table, roles, options).reading()


class _Pairing:
    """Every mask has one entry per row, in order of time."""

    def __init__(self, table: Table, roles: Roles, options: Options) -> None:
        self.table, self.roles, self.options = table, roles, options
        table.load([*roles.columns(), *roles.clocks[:1]])
        self.labels = table.use_labels(roles.action[0]) if len(roles.action) == 1 else []
        self.order = arrange(table, roles, options)
        self.size = len(self.order.ends)
        self.steps = Steps(table, roles, options, self.order)
        self.checks_joins = not roles.next_state and options.jumps != "keep"
        self.bad = BadCells(table, self.order.rows, self.checks_joins)

    def reading(self) -> Reading:
        table, roles, order = self.table, self.roles, self.order
        terminal, flagged, breaks = self.steps.marks()
        ends = self.steps.ending(breaks, terminal)
        steps = np.ones(self.size, bool) if self.steps.closing is None else ~self.steps.closing
        rewards = self.steps.column(roles.reward, "reward", breaks)
        has_successor = steps if roles.next_state else ~(ends | order.gaps)
        resets = self.steps.automatic_resets(rewards, flagged, has_successor & ~terminal)
        unusable = {"an automatic reset, and no transition": resets}
        if not roles.next_state:
            unusable["the last of a cut episode, so without a successor"] = ends & steps & ~terminal
            cause = f"a gap or a repeat in {order.clock}" if order.clock else "a missing row or another file"
            unusable[f"followed by {cause}"] = order.gaps & ~ends & ~terminal
        if self.steps.closing is not None:
            unusable["an episode's last state alone, used as a successor"] = self.steps.closing
        usable = ~functools.reduce(np.logical_or, unusable.values())
        if (spoiled := self._spoiled(usable, terminal)) is not None:
            unusable["with a bad cell, or followed by one"] = spoiled
            usable &= ~spoiled

        data, kept = self._transitions(usable, terminal, rewards, has_successor)
        if self.checks_joins and len(jumps := self._unmarked_resets(data, kept)):
            unusable["followed by a jump that nothing marks"] = marks = np.isin(np.arange(self.size), jumps)
            usable, ends = usable & ~marks, ends | marks
            data, kept = self._transitions(usable, terminal, rewards, has_successor)
        dropped = {why: int(np.count_nonzero(mask)) for why, mask in unusable.items()}
        dropped["a copy of another row"] = order.repeats
        dropped["without a time or an episode"] = len(table) - self.size - order.repeats
        return Reading(
            data=dataclasses.replace(data, episode=_numbered(ends, ~usable) if order.known else None),
            table=table,
            rows=self.steps.in_table(kept),
            rewards=rewards,
            is_step=steps & (flagged | ~resets),
            ends=ends if order.known else None,
            ids=order.ids,
            columns=self._columns_by_role(),
            ignored=self._ignored(),
            dropped={why: count for why, count in dropped.items() if count},
        )

    def _transitions(
        self, usable: np.ndarray, terminal: np.ndarray, rewards: np.ndarray, has_successor: np.ndarray
    ) -> tuple[Transitions, Rows]:
        table, roles, dropped = self.table, self.roles, np.flatnonzero(~usable)
        if len(dropped) == self.size:
            by = f"; {option('episode')} is {roles.episode}" if roles.episode else ""
            raise InputError(f"no row has a successor, so the log holds no transition{by}")
        kept = all_but(dropped, self.size)
        rows, terminal, reward = self.steps.in_table(kept), pick(terminal, kept), pick(rewards, kept)
        state = table.restored(roles.state, table.gather(roles.state, rows))
        if roles.next_state:
            next_state = self.steps.logged_successors(rows, terminal, state.shape)
        else:
            next_state = table.gather(roles.state, self.steps.in_table(following(kept, self.size)))
            alone = np.flatnonzero(~pick(has_successor, kept))  # terminal rows, which stand in for their own
            next_state[alone] = state[alone]
            next_state = next_state.astype(state.dtype, copy=False)
        if isinstance(roles.reward, Formula):
            self._check_computed_reward(kept, reward)
        action, labels = table.restored(roles.action, table.gather(roles.action, rows)), self.labels
        if labels and (self.bad.needed or self.order.unplaced is not None):
            action, labels = self._without_stray_labels(action)
        state_names = table.components(roles.state)
        notes = Notes(
            state_names=tuple(state_names),
            action_names=tuple(table.components(roles.action)),
            action_labels=tuple(labels),
            angles=self._angles(state_names),
            dropped_rows=len(table) - len(reward),
            reading=as_json(self.options),
        )
        data = Transitions(
            state=_owned(state),
            action=_owned(action),
            reward=_owned(reward),
            next_state=_owned(next_state),
            terminal=terminal,
            notes=notes,
        )
        return data, kept

    def _spoiled(self, usable: np.ndarray, terminal: np.ndarray) -> np.ndarray | None:
        """Mark the usable rows whose transition needs a bad cell."""
        roles, bad, goes_on = self.roles, self.bad, usable & ~terminal
        single = roles.reward, roles.terminal, roles.timeout, roles.first, *roles.last
        here = [
            bad.among([*roles.state, *roles.action], usable),
            bad.among([name for name in single if isinstance(name, str)], usable, readings=False),
            bad.among(roles.next_state, goes_on),
        ]
        after = [] if roles.next_state else [bad.among(roles.state, np.roll(goes_on, 1))]
        # A comparison would turn a bad cell into a plain false, so check what the formulas read.
        for seen in self.steps.formulas:
            read_next = np.roll(usable & seen.has_successor, 1)
            for masks, names, needed in ((here, seen.used, usable), (after, seen.used_next, read_next)):
                masks += [
                    bad.add(name, seen.unreadable(name), needed) for name in names if name in seen.texts
                ]
                numeric = [name for name in names if name not in seen.texts and name not in roles.next_state]
                masks.append(bad.among(numeric, needed))
        bad.refuse_if_many()
        found = [mask for mask in here if mask is not None]
        found += [np.roll(mask, -1) for mask in after if mask is not None]
        return functools.reduce(np.logical_or, found) if found else None

    def _without_stray_labels(self, action: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """A word that stands only beside bad cells is a status, and no action."""
        bad = functools.reduce(np.logical_or, self.bad.needed.values(), np.zeros(len(self.table), bool))
        ids = self.table.numbers(self.roles.action[0])[self.order.rows][~bad[self.order.rows]]
        real = np.unique(ids[np.isfinite(ids)]).astype(int)
        return np.searchsorted(real, action).astype(action.dtype), [self.labels[number] for number in real]

    def _unmarked_resets(self, data: Transitions, kept: Rows) -> np.ndarray:
        sure, possible = continuity.unmarked_resets(
            data.state, data.action, data.next_state, data.terminal, data.notes.angles
        )
        found = possible if len(sure) or self.options.jumps == "drop" else sure
        if not len(found):
            return found
        places = indices(kept, self.size)[found]
        where = self.table.place(int(indices(self.order.rows, len(self.table))[places[0]]))
        keep = f"if they are real, pass {option('jumps', 'keep')}"
        if len(found) > MOST_LONE_RESETS and self.options.jumps is None:
            raise InputError(
                f"the state jumps {len(found):,} times, first after {where}, as at unmarked resets. "
                f"Mark the episodes with {option('episode')}, {option('timeout')} or {option('time_limit')}. "
                f"To drop the jumps that can be seen, pass {option('jumps', 'drop')}; {keep}"
            )
        self.table.assumptions.append(f"the state's jumps, the first after {where}, are resets; {keep}")
        return places

    def _check_computed_reward(self, rows: Rows, reward: np.ndarray) -> None:
        if not (finite := np.isfinite(reward)).all():
            bad, seen, kept = int(finite.argmin()), self.steps.formulas[-1], indices(rows, self.size)
            cause = ""
            if seen.used_next and not seen.has_successor[kept[bad]]:
                cause = ", since this terminal row has no next one: give it a reward of its own with where()"
            place = self.table.place(int(indices(self.steps.in_table(kept), len(self.table))[bad]))
            raise InputError(f"{place}: the reward, {self.roles.reward}, is {reward[bad]}{cause}")

    def _angles(self, state_names: list[str]) -> Angles:
        places = {simplified(name): place for place, name in enumerate(state_names)}
        angles = []
        for wanted, period in periods_of(self.options.angles).items():
            for name in self.table.components(self.table.select([str(wanted)], option("angles"))):
                if simplified(name) not in places:
                    raise InputError(f"{name!r} is in {option('angles')}, but is no part of the state")
                angles.append((places[simplified(name)], period))
        return tuple(angles)

    def _ignored(self) -> list[str]:
        computed = [name for seen in self.steps.formulas for name in (*seen.used, *seen.used_next)]
        clock = self.order.clock.names if self.order.clock else []
        used = set(map(self.table.base, (*self.roles.columns(), *computed, *self.order.episode, *clock)))
        return [name for name in self.table.names if name not in used]

    def _columns_by_role(self) -> dict[str, list[str]]:
        roles = self.roles
        single = {"reward": roles.reward, "terminal": roles.terminal, "timeout": roles.timeout}
        found = {
            "state": roles.state,
            "action": roles.action,
            "next_state": roles.next_state,
            **{role: [str(source)] for role, source in single.items() if source},
            "episode": [*self.order.episode, *roles.last, *filter(None, [roles.first])],
            "time": self.order.clock.names if self.order.clock else [],
        }
        return {role: names for role, names in found.items() if names}


def _numbered(ends: np.ndarray, unusable: np.ndarray) -> np.ndarray:
    """Number the episodes of the rows that are kept, from 0."""
    last, dropped = np.flatnonzero(ends), np.flatnonzero(unusable)
    kept = np.diff(last + 1 - np.searchsorted(dropped, last, "right"), prepend=0)
    return np.repeat(np.arange(np.count_nonzero(kept), dtype=np.int32), kept[kept > 0])


def _owned(array: np.ndarray) -> np.ndarray:
    """Copy what Arrow or the caller's data frame lent, and what is in a foreign byte order."""
    is_own = array.flags.writeable and array.dtype.isnative
    return array if is_own else array.astype(array.dtype.newbyteorder("="))
