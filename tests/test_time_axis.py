"""The clock: its spellings, and rows that are missing, repeated, reversed or from several units."""

import numpy as np
import pandas as pd
import pytest

import npalp_jax as npalp
from tests.plant_logs import TANK, read_steps, spelled, tank, true_steps

CLEAN = tank()
FORMS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%dT%H:%M:%S+01:00",
    "%Y/%m/%d %H:%M",
    "%Y%m%dT%H%M%S",
    "%Y%m%d %H:%M:%S",
    "%m/%d/%Y %H:%M",
    "%d/%m/%y %H:%M",
    "%d.%m.%Y %H:%M:%S,%f",
    "%m/%d/%Y, %I:%M:%S %p",
    "%d-%b-%y %H:%M:%S",
    "%d %B %Y %H:%M CET",
    "%b %d, %Y %I:%M%p",
    "%a %b %d %H:%M:%S %Y",
]
GAP = range(300, 330)


@pytest.mark.parametrize("form", [*FORMS, "%H:%M", "%I:%M:%S %p"])
@pytest.mark.parametrize("name", ["Time", "Zeitpunkt"])
def test_a_clock_is_found_in_any_spelling(saved, form, name):
    table = spelled(CLEAN.drop(index=GAP)[::-1], form).rename(columns={"Time": name})
    assert read_steps(saved(table.to_csv(index=False))) == true_steps(CLEAN, GAP)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("start", ["2025-03-04 20:00", "2025-12-31 20:00"])
def test_a_missing_day_is_a_gap(form, start):
    table = tank(start=start, every="15min")
    assert read_steps(spelled(table.drop(index=range(100, 196)), form)) == true_steps(table, range(100, 196))


@pytest.mark.parametrize(("day", "hour"), [("%Y-%m-%d", "%H:%M:%S"), ("%d/%m/%Y", "%I:%M %p")])
@pytest.mark.parametrize("names", [("Date", "Time"), ("Tag", "Uhrzeit")])
def test_the_day_and_the_time_of_day_may_be_two_columns(saved, day, hour, names):
    table = tank(every="15min")
    parts = dict(zip(names, map(table.Time.dt.strftime, (day, hour)), strict=True))
    split = table.drop(columns="Time").assign(**parts).drop(index=range(100, 196))[::-1]
    assert read_steps(saved(split.to_csv(index=False))) == true_steps(table, range(100, 196))


@pytest.mark.parametrize(("name", "first"), [("ts", 1.7e9), ("x", 1.7e12), ("Elapsed (min)", 0)])
def test_a_clock_may_be_a_number(name, first):
    table = CLEAN.drop(columns="Time").assign(**{name: first + 60 * CLEAN.index})
    assert read_steps(table.drop(index=GAP)[::-1]) == true_steps(CLEAN, GAP)


def test_a_nameless_count_shows_gaps_and_is_asked_about_if_it_falls(saved):
    table = CLEAN.drop(columns="Time").drop(index=GAP)
    assert read_steps(saved(table.to_csv())) == true_steps(CLEAN, GAP)
    with pytest.raises(npalp.InputError, match=r"counts down.*time='column 1'"):
        read_steps(path := saved(table[::-1].to_csv()))
    assert read_steps(path, time="column 1") == true_steps(CLEAN, GAP)


def test_day_and_month_are_asked_about_if_the_order_does_not_tell():
    days = [tank(40, seed, f"2025-{day} 10:00") for seed, day in enumerate(["02-03", "03-02"])]
    shuffled = spelled(pd.concat(days), "%d/%m/%Y %H:%M").sample(frac=1, random_state=0)
    with pytest.raises(npalp.InputError, match=r"day_first=True.*--month-first"):
        read_steps(shuffled)
    assert read_steps(shuffled, day_first=True) == true_steps(days[0]) + true_steps(days[1])
    assert read_steps(shuffled, day_first=False) == true_steps(days[1]) + true_steps(days[0])
    with pytest.raises(npalp.InputError, match="'13/03/2025' does not fit day_first=False"):
        read_steps(spelled(CLEAN, "%d/%m/%Y %H:%M"), day_first=False)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.8])
@pytest.mark.parametrize("jitter", [0, 4])
def test_any_share_of_rows_may_be_missing(share, jitter):
    random = np.random.default_rng(0)
    table = CLEAN.assign(Time=CLEAN.Time + pd.to_timedelta(random.uniform(0, jitter, len(CLEAN)), "s"))
    missing = np.flatnonzero(random.random(len(table)) < share)
    assert read_steps(table.drop(index=missing)) == true_steps(table, missing)


def test_an_uneven_clock_has_no_gaps():
    assert read_steps(CLEAN.assign(Time=np.random.default_rng(0).uniform(1, 3, 600).cumsum())) == true_steps(
        CLEAN
    )


@pytest.mark.parametrize("numeric", [False, True])
@pytest.mark.parametrize(
    "rows",
    [np.arange(1800) // 3, np.r_[0:400, 100:600], np.r_[300:600, 50:350, 0:60], np.r_[0:600, 0:600][::-1]],
    ids=["thrice", "overlap", "overlaps in disorder", "the whole export twice, newest first"],
)
def test_copies_of_rows_count_once(rows, numeric):
    table = CLEAN.assign(Time=1.7e9 + CLEAN.index) if numeric else CLEAN
    assert read_steps(table.iloc[rows]) == true_steps(CLEAN)
    assert npalp.inspect(table.iloc[rows], **TANK).dropped["a copy of another row"] == len(rows) - 600


@pytest.mark.parametrize("is_sorted", [False, True])
def test_the_hour_that_comes_twice_makes_no_false_step(is_sorted):
    local = CLEAN.assign(Time=CLEAN.Time - pd.to_timedelta((CLEAN.index >= 300).astype(int), "h"))
    steps = read_steps(local.sort_values("Time", kind="stable") if is_sorted else local)
    assert set(steps) <= set(true_steps(CLEAN))
    assert len(steps) >= (470 if is_sorted else 598)


def test_a_clock_too_coarse_for_its_rows_keeps_their_order():
    table = tank(every="10s")
    assert read_steps(spelled(table, "%m/%d/%Y %H:%M")[::-1]) == true_steps(table)


@pytest.mark.parametrize("rows_a_day", [50, 200, 600])
def test_the_date_of_a_run_makes_no_copies_of_its_rows(rows_a_day):
    cell = np.random.default_rng(0).integers(3, size=600)
    day = (pd.Timestamp("2025-03-01") + pd.to_timedelta(np.arange(600) // rows_a_day, "D")).strftime(
        "%d.%m.%Y"
    )
    data = npalp.read({"day": day, "version": ["20.14.1"] * 600, "obs": cell, "action": cell, "reward": cell})
    assert data.next_state.tolist() == cell[1:].tolist()


@pytest.mark.parametrize("names", [("A", "B"), (7, 9)])
@pytest.mark.parametrize("layout", ["by time", "offset", "by day", "stacked", "no clock", "with gaps"])
def test_units_on_one_clock_are_kept_apart(layout, names):
    other = tank(seed=1, start="2025-03-12 20:00:01" if layout == "offset" else "2025-03-12 20:00")
    both = pd.concat([CLEAN.assign(Which=names[0]), other.assign(Which=names[1])], ignore_index=True)
    both = both.iloc[np.argsort(both.Time.dt.day if layout == "by day" else both.Time, kind="stable")]
    missing = np.flatnonzero(np.random.default_rng(0).random(1200) < 0.3 * (layout == "with gaps"))
    both = both.drop(index=missing, columns=["Time"] * (layout == "no clock"))
    try:
        steps = read_steps(both.sort_index() if layout == "stacked" else both)
    except npalp.InputError as error:
        assert (names[0], "episode='Which'" in str(error)) == (7, True)  # noqa: PT017
        steps = read_steps(both, episode="Which", terminal=False)
    assert sorted(steps) == sorted(true_steps(CLEAN, missing) + true_steps(other, missing - 600))


def test_units_that_nothing_tells_apart_are_refused():
    with pytest.raises(npalp.InputError, match="time of the row before in 'Time', but other values"):
        read_steps(pd.concat([CLEAN, tank(seed=1)]).sort_values("Time", kind="stable"))


@pytest.mark.parametrize("seed", range(60))
def test_a_random_export_gives_only_steps_that_happened(saved, seed):
    random = np.random.default_rng(seed)
    start = pd.Timestamp("2025-01-01") + pd.Timedelta(minutes=int(random.integers(500_000)))
    clean = tank(300, seed, start, random.choice(["min", "10min", "h"]))
    form = str(random.choice(FORMS))
    table = spelled(clean, form).astype(object)
    lost = np.flatnonzero(random.random(300) < random.choice([0, 0.05, 0.4]))
    spoilt = random.choice(300, random.choice([0, 3, 20]), replace=False)
    for row in spoilt:
        column = random.choice(table.columns)
        table.loc[row, column] = random.choice(
            ["", "Bad", "I/O Timeout", "#N/A", "-9999"][: 4 + (column == "Temp")]
        )
    rows = np.setdiff1d(np.arange(300), lost)
    rows = np.sort(np.r_[rows, random.choice(rows, random.choice([0, 5, 300]))])
    rows = [rows, rows[::-1], np.r_[rows[100:], rows[:130]], random.permutation(rows)][random.integers(4)]
    table = table.iloc[rows].rename(columns={"Time": random.choice(["Time", "DATE", "ts", "when"])})
    separator, decimal = [(",", "."), (";", ","), ("\t", ".")][random.integers(3)]
    table[["Temp", "Inflow"]] = table[["Temp", "Inflow"]].map(lambda cell: str(cell).replace(".", decimal))
    text = random.choice(["", "Tank 3\n\n"]) + table.to_csv(index=False, sep=separator)
    path = saved(
        text + random.choice(["", "End of report\n", f"Average{separator}58{separator}1{separator}\n"])
    )
    try:
        steps = read_steps(path)
    except npalp.InputError as error:
        assert "day_first=" in str(error)  # noqa: PT017
        steps = read_steps(path, day_first=form.startswith("%d"))
    assert len(set(steps)) == len(steps)
    assert set(true_steps(clean, [*lost, *spoilt])) <= set(steps) <= set(true_steps(clean))
