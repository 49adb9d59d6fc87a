"""Put rows in order of episode and time, and find where one does not follow from the last."""

import dataclasses

import numpy as np
import pandas as pd

from npalp_jax.errors import InputError
from npalp_jax.logs import interleaving
from npalp_jax.logs.clock import Clock, find_clock, regular_tick, sample
from npalp_jax.logs.options import Options, option
from npalp_jax.logs.roles import Roles
from npalp_jax.logs.rows import EVERY_ROW
from npalp_jax.logs.table import Table

OFTEN_SHARED = 0.1  # the share of rows with another's time from which that needs an explanation
LONG_PAUSE = 20  # times the ninth decile of an uneven clock's ticks


@dataclasses.dataclass(kw_only=True)
class Order:
    """`rows` selects and sorts the table. The masks follow that order, and mark the row before each break."""

    rows: np.ndarray | slice = dataclasses.field(default_factory=lambda: EVERY_ROW)
    ends: np.ndarray  # the episode id changes, or the clock starts again
    gaps: np.ndarray  # the clock skips or repeats
    ids: np.ndarray | None = None
    episode: list[str]  # the columns that `ids` come from
    clock: Clock | None = None
    known: bool = True  # false of shuffled rows that nothing puts in order
    unplaced: np.ndarray | None = None  # marks the table's rows that lack a time or an id
    repeats: int = 0  # rows left out as copies
    shared: float = 0  # the share of the others that have the time of an earlier one
    assumptions: list[str] = dataclasses.field(default_factory=list)

    def take(self, places: np.ndarray) -> None:
        """Keep these places of the present order, and end episodes where the id changes."""
        self.rows = places if isinstance(self.rows, slice) else self.rows[places]
        self.ids = None if self.ids is None else self.ids[places]
        self.ends, self.gaps = _changes(self.ids, len(places)), np.zeros(len(places), bool)


def arrange(table: Table, roles: Roles, options: Options) -> Order:
    clock = None if table.is_paired else find_clock(table, roles, options)
    order = _arranged(table, roles, options, roles.episode, clock)
    if not roles.next_state and options.time is not False and not table.declared:
        times = clock.times[order.rows] if clock and order.shared > OFTEN_SHARED else None
        if unit := interleaving.unit_column(table, roles, order.rows, order.ids, times):
            order = _arranged(table, roles, options, [*roles.episode, unit], clock)
            order.assumptions.append(f"{unit!r} tells apart units that were logged side by side")
    if not order.known and not roles.next_state:
        raise InputError(
            f"the rows seem shuffled, and nothing puts them in order: name the columns with {option('time')} "
            f"and {option('episode')}, or pass {option('time', False)} if they are in order"
        )
    if order.known and not table.is_paired:
        _mark_gaps(table, roles, order)
    table.assumptions += order.assumptions
    return order


def _arranged(table: Table, roles: Roles, options: Options, episode: list[str], clock: Clock | None) -> Order:
    size, columns = len(table), [table.ids(name) for name in episode]
    ids = columns[0] if columns else None
    if len(columns) > 1:
        ids = pd.DataFrame(dict(enumerate(columns))).groupby(list(range(len(columns)))).ngroup().to_numpy()
    order = Order(ends=_changes(ids, size), gaps=np.zeros(size, bool), ids=ids, episode=episode, clock=clock)
    if table.is_paired:
        return order
    needed = dict(zip(episode, columns, strict=True)) | ({clock.names[-1]: clock.times} if clock else {})
    missing = {name: ~np.isfinite(values) for name, values in needed.items() if values.dtype.kind == "f"}
    if (unplaced := table.tolerated(missing)) is not None:
        order.unplaced = unplaced
        order.take(np.flatnonzero(~unplaced))
    if order.ids is not None:
        _group(order, order.ids, trust_file=options.time is False)
    if clock is not None and order.known:
        _sort(table, roles, order, clock, is_given=options.time is not None)
    return order


def _changes(ids: np.ndarray | None, rows: int) -> np.ndarray:
    ends = np.zeros(rows, bool)
    if ids is not None:
        np.not_equal(ids[1:], ids[:-1], out=ends[:-1])
    return ends


def _by_time(groups: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the places sorted by group and time, and the ticks between them, NaN from group to group."""
    places = np.lexsort((times, groups))
    return places, np.where(np.diff(groups[places]) == 0, np.diff(times[places]), np.nan)


def _group(order: Order, ids: np.ndarray, trust_file: bool) -> None:
    """Bring together the rows of an episode whose id comes back after another's."""
    last_rows = np.r_[np.flatnonzero(order.ends), len(ids) - 1]
    if len(pd.unique(ids[last_rows])) == len(last_rows):
        return
    in_long_runs = (np.diff(last_rows, prepend=-1) == 1).mean() < 0.2
    if in_long_runs:
        ticks = np.zeros(1) if order.clock is None else _by_time(ids, order.clock.times[order.rows])[1]
        if not (ticks.all() and regular_tick(ticks)):
            order.assumptions.append("an episode id that comes back after another starts a new episode")
            return
    places = np.argsort(ids, kind="stable")
    if order.clock is None and not trust_file and not _take_turns(places, _changes(ids[places], len(ids))):
        order.known = False
        return
    order.take(places)
    order.assumptions.append("the rows of different episodes are mixed, and were grouped by episode")


def _take_turns(rows: np.ndarray, ends: np.ndarray) -> bool:
    """Tell whether episodes that run side by side log one row each in turn, as a vector environment does."""
    first, last = np.sort(rows[np.r_[True, ends[:-1]]]), np.sort(rows[np.r_[ends[:-1], True]])
    side_by_side = (np.arange(1, len(first) + 1) - np.searchsorted(last, first)).max()
    return bool(np.diff(rows)[~ends[:-1]].max() <= side_by_side)


def _sort(table: Table, roles: Roles, order: Order, clock: Clock, is_given: bool) -> None:
    """Turn round what is newest first, leave out copies, and sort what is one run."""

    def survey() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        times, inside = clock.times[order.rows], ~order.ends[:-1]
        return times, np.where(inside, np.diff(times), np.nan), np.r_[0, np.cumsum(~inside)]

    if ((np.diff(clock.times[order.rows]) > 0) | order.ends[:-1]).all():
        return
    times, ticks, episode = survey()
    if (ticks < 0).sum() > 3 * (ticks > 0).sum():
        order.take(np.lexsort((-np.arange(len(times)), episode)))
        order.assumptions.append(f"by {clock}, the newest row is first")
        times, ticks, episode = survey()
    back = ticks < 0
    scrambled = 3 * back.sum() > np.count_nonzero(np.nan_to_num(ticks))
    # Runs that each count from the same start have equal times, and perhaps equal rows, yet are no copies.
    restarts = not clock.is_dated and back.any() and (times[1:][back] == times.min()).all()
    places, sorted_ticks = (np.arange(len(times)), ticks) if restarts else _by_time(episode, times)
    tied = np.flatnonzero(sorted_ticks == 0)
    if 0 < len(tied) < interleaving.MOST_TIED * np.isfinite(ticks).sum() and not roles.next_state:
        rows = np.arange(len(table))[order.rows][places]
        copies = _copies(table, roles, rows, tied)
        if clock.is_dated or not back.any() or len(copies) == len(tied):
            order.shared = (len(tied) - len(copies)) / (len(rows) - len(copies))
            # Under a clock that is too coarse to tell rows apart, equal ones are a steady state.
            if len(copies) and (
                order.shared <= OFTEN_SHARED or len(tied) <= 2 * len(copies) <= 1.8 * len(rows)
            ):
                order.take(np.delete(np.arange(len(rows)), places[copies]))
                order.repeats = len(copies)
                times, ticks, episode = survey()
    if not (back := ticks < 0).any():
        return
    places, sorted_ticks = _by_time(episode, times)
    tick = regular_tick(sorted_ticks)
    # Two runs with their own clocks would merge into one with shorter ticks.
    merges = not scrambled and np.nanmedian(sorted_ticks) < 0.75 * (regular_tick(ticks) or 0)
    is_distinct = sorted_ticks.all() or (scrambled and clock.is_dated and order.shared <= OFTEN_SHARED)
    if is_distinct and not merges and (tick or clock.is_dated or (scrambled and is_given)):
        order.take(places)
        order.assumptions.append(f"the rows were sorted by {clock}")
    elif scrambled and np.ptp(times[1:][back]) > 0:
        order.known = False
    else:
        order.ends[:-1] |= back
        order.assumptions.append(f"an episode starts wherever {clock} goes back")


def _copies(table: Table, roles: Roles, rows: np.ndarray, tied: np.ndarray) -> np.ndarray:
    """Return the places of rows that repeat an earlier one with their time. `tied` rows share the next's."""
    places = np.union1d(tied, tied + 1)
    moment = np.cumsum(~np.isin(places - 1, tied))
    names = [*roles.state, *roles.action, *([roles.reward] if isinstance(roles.reward, str) else [])]
    values = table.gather(names, rows[places]).reshape(len(places), -1)
    return places[pd.DataFrame(np.column_stack([moment, values])).duplicated().to_numpy()]


def _mark_gaps(table: Table, roles: Roles, order: Order) -> None:
    clock, inside, tick = order.clock, ~order.ends[:-1], None
    if clock is not None:
        ticks = np.diff(clock.times[order.rows])
        usual = sample(ticks[inside])
        if tick := regular_tick(usual):
            order.gaps[:-1] = ticks > 1.5 * tick
        elif (usual > 0).any():
            order.gaps[:-1] = ticks > LONG_PAUSE * np.quantile(usual[usual > 0], 0.9, method="lower")
        tied = (ticks == 0) & inside
        if tied.any() and (usual > 0).any():
            if 4 * tied.sum() <= inside.sum():
                order.gaps[:-1] |= tied
                order.gaps[1:-2] |= tied[:-2] & tied[2:]  # which of two rows follows which is unknown
            elif not roles.next_state:
                interleaving.require_one_run(table.gather(roles.state, order.rows), tied, inside, str(clock))
                order.assumptions.append(f"rows with one time in {clock} follow each other")
    if order.unplaced is not None and not tick:  # a regular clock shows the hole itself
        order.gaps[:-1] |= np.diff(np.cumsum(order.unplaced)[order.rows]) != 0
    if table.part is not None and not roles.next_state and (clock is None or order.shared > OFTEN_SHARED):
        # Nothing says that one file goes on from another.
        (order.gaps if order.ids is not None else order.ends)[:-1] |= np.diff(table.part[order.rows]) != 0
    order.gaps &= ~order.ends
