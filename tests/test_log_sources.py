"""Logs in several files, in workbooks, from MATLAB, without a header, and in the layouts of RL libraries."""

import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.io

import npalp_jax as npalp
from tests.plant_logs import TANK, read_steps, spelled, tank, true_steps
from tests.problems import write_columns

CLEAN = tank()


def swings(episodes=4, length=30):
    """Return arrays [episodes, length, ...] of an oscillator. Each episode ends at a terminal."""
    random = np.random.default_rng(0)
    state, action = np.empty((episodes, length + 1, 2)), random.uniform(-1, 1, (episodes, length, 1))
    state[:, 0] = random.uniform(-1, 1, (episodes, 2))
    for step in range(length):
        state[:, step + 1] = state[:, step] @ [[0.98, -0.15], [0.15, 0.98]] + action[:, step] * [0, 0.03]
    ends = np.arange(length) == np.full((episodes, 1), length - 1)
    return {
        "obs": state[:, :-1],
        "action": action,
        "reward": -state[:, 1:, 0],
        "terminated": ends,
        "next_obs": state[:, 1:],
    }


SWINGS = swings()
FLAT = {name: np.concatenate(array) for name, array in SWINGS.items()}


def without(columns, *names):
    return {name: column for name, column in columns.items() if name not in names}


def assert_is_swings(data):
    goes_on = ~FLAT["terminated"]
    np.testing.assert_array_equal(data.state, FLAT["obs"])
    np.testing.assert_array_equal(data.next_state[goes_on], FLAT["next_obs"][goes_on])
    np.testing.assert_array_equal(data.action.ravel(), FLAT["action"].ravel())
    np.testing.assert_array_equal(data.reward, FLAT["reward"])
    np.testing.assert_array_equal(data.terminal, FLAT["terminated"])
    np.testing.assert_array_equal(data.episode, np.arange(120) // 30)


def test_daily_exports_join_up_however_each_was_saved(tmp_path):
    spelled(CLEAN[:250], "%d.%m.%Y %H:%M").to_csv(tmp_path / "day9.csv", sep=";", decimal=",", index=False)
    last = spelled(CLEAN[230:], "%d.%m.%Y %H:%M").rename(columns=str.upper).iloc[::-1, ::-1]
    last.assign(TEMP=last.TEMP.astype(object).mask(last.index == 400, "Bad")).to_csv(
        tmp_path / "day10.csv", index=False
    )
    CLEAN[:0].to_csv(tmp_path / "day11.csv")
    (tmp_path / "README.txt").write_text("Exports of tank 3")
    for source in (tmp_path, tmp_path / "day*.csv", [tmp_path / "day10.csv", str(tmp_path / "day9.csv")]):
        assert read_steps(source) == true_steps(CLEAN, [400])
    assert any(
        "day10.csv, row 200 (line 201)" in text for text in npalp.inspect(tmp_path, **TANK).assumptions
    )
    CLEAN.drop(columns="Inflow").to_csv(tmp_path / "day12.csv")
    with pytest.raises(npalp.InputError, match=r"day12\.csv has no column 'Inflow'"):
        read_steps(tmp_path)
    CLEAN.to_parquet(tmp_path / "all.parquet")
    with pytest.raises(npalp.InputError, match=r"holds \.csv and \.parquet files"):
        read_steps(tmp_path)
    with pytest.raises(npalp.InputError, match="no log there"):
        read_steps(tmp_path / "week*.csv")


def test_parquet_parts_are_one_log(tmp_path):
    CLEAN.assign(day=CLEAN.Time.dt.day).to_parquet(tmp_path, partition_cols=["day"])
    (tmp_path / "_SUCCESS").touch()
    assert read_steps(tmp_path) == true_steps(CLEAN)


def test_files_of_two_units_never_join(tmp_path):
    units = [CLEAN, tank(seed=1)]
    for number, table in enumerate(units):
        for day, rows in table.groupby(table.Time.dt.day):
            rows.to_csv(tmp_path / f"{day}-{number}.csv", index=False)
    assert sorted(read_steps(tmp_path)) == sorted(
        set(true_steps(units[0]) + true_steps(units[1])) - {true_steps(unit)[239] for unit in units}
    )


def test_with_no_clock_each_file_is_an_episode(tmp_path):
    episodes = [
        {name: array[number] for name, array in without(SWINGS, "next_obs").items()} for number in range(4)
    ]
    for number, columns in zip((1, 2, 10, 11), episodes, strict=True):
        np.savez(tmp_path / f"run{number}.npz", **columns)
    assert_is_swings(npalp.read(tmp_path))
    assert npalp.read([without(columns, "terminated") for columns in episodes]).notes.dropped_rows == 4


@pytest.mark.core
def test_a_workbook_reads_as_its_csv(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "tank.xlsx") as book:
        pd.DataFrame({"Exported by": ["the historian"]}).to_excel(book, sheet_name="About")
        table = CLEAN[::-1].assign(Level=(CLEAN.Heater == "on").astype(int))
        table.to_excel(book, sheet_name="Data", startrow=2, startcol=1, index=False)
        book.sheets["Data"]["A1"] = "Tank 3"
        book.sheets["Data"].append([None, "Average", 58.1, 1.0, None, 0.5])
    assert read_steps(path) == true_steps(CLEAN)
    assert npalp.read(path, **TANK | {"action": "level"}).action.dtype.kind == "i"
    with pd.ExcelWriter(path, mode="a") as book:
        CLEAN[:100].to_excel(book, sheet_name="Short", index=False)
    with pytest.raises(npalp.InputError, match=r"'Data', 'Short'.*sheet="):
        read_steps(path)
    assert read_steps(path, sheet="short") == true_steps(CLEAN[:100])


def test_a_sheet_with_a_far_cell_is_refused_unread(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "tank.xlsx") as book:
        CLEAN[:5].to_excel(book)
        book.sheets["Sheet1"]["XFD1000000"] = 1
    with pytest.raises(npalp.InputError, match="over the limit"):
        read_steps(path)


@pytest.mark.parametrize("layout", ["variables", "struct", "time last", "7.3"])
def test_matlab_files(tmp_path, layout):
    columns, path = FLAT | {"dt": np.array(0.1)}, tmp_path / "log.mat"
    if layout == "7.3":
        with h5py.File(path, "w", userblock_size=512) as file:
            file.update({name: np.atleast_2d(column.T).astype(float) for name, column in columns.items()})
        with path.open("r+b") as file:
            file.write(b"MATLAB 7.3 MAT-file")
    else:
        columns = {name: column.T if layout == "time last" else column for name, column in columns.items()}
        scipy.io.savemat(path, {"log": columns} if layout == "struct" else columns)
    assert_is_swings(npalp.read(path))


@pytest.mark.parametrize("header", ["", "Rig 3\n", "0,1,2,3,4\n", "x,v,u,r,end\n"])
@pytest.mark.parametrize("separator", [",", " ", ";"])
def test_columns_by_position(saved, header, separator):
    rows = np.column_stack(list(without(FLAT, "next_obs").values()))
    text = (header + "".join(",".join(map(repr, row)) + "\n" for row in rows.tolist())).replace(
        ",", separator
    )
    path = saved(text.replace(".", ",") if separator == ";" else text)
    for source in (path, rows):
        assert_is_swings(npalp.read(source, state=[0, 1], action=2, reward=3, terminal=4, time_limit=0))


def test_a_first_row_with_words_is_no_header(saved):
    path = saved(CLEAN[::-1].to_csv(index=False, header=False))
    assert read_steps(path, state=["1", "2"], action="3", reward="-abs(next_column_1 - 60)") == true_steps(
        CLEAN
    )
    with pytest.raises(npalp.InputError, match=r"add a header, or count from 0"):
        read_steps(path)


@pytest.mark.parametrize("group", ["data/demo_{}", "episode_{}", "{}", "2025-03-{}"])
@pytest.mark.parametrize("successors", ["next_obs", "one more row", "none"])
def test_hdf5_with_a_group_for_each_episode(tmp_path, group, successors):
    arrays = SWINGS if successors == "next_obs" else without(SWINGS, "next_obs")
    if successors == "one more row":
        arrays["obs"] = np.concatenate([SWINGS["obs"], SWINGS["next_obs"][:, -1:]], axis=1)
    columns = {
        f"{group.format(8 + number)}/{name.replace('obs', 'obs/joint')}": array[number]
        for name, array in arrays.items()
        for number in range(4)
    }
    assert_is_swings(npalp.read(write_columns(tmp_path / "log.h5", columns | {"mask/train": [0]})))


@pytest.mark.core
def test_hdf5_packed_with_zstd_and_an_arrow_stream(tmp_path):
    with h5py.File(tmp_path / "log.h5", "w") as file:
        for name, column in FLAT.items():
            file.create_dataset(name, data=column, **hdf5plugin.Zstd())
    assert_is_swings(npalp.read(tmp_path / "log.h5"))
    table = pa.table({name: column.tolist() for name, column in FLAT.items()})
    with pa.ipc.new_stream(tmp_path / "log.arrow", table.schema) as stream:
        stream.write_table(table, 50)
    assert_is_swings(npalp.read(tmp_path / "log.arrow"))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("omitted", ["next_obs", None])
def test_arrays_with_lanes(tmp_path, axis, omitted):
    arrays = {name: np.moveaxis(array, 1, axis) for name, array in without(SWINGS, omitted).items()}
    np.savez(tmp_path / "log.npz", **arrays)
    for source in (arrays, tmp_path / "log.npz", write_columns(tmp_path / "log.h5", arrays)):
        assert_is_swings(npalp.read(source))


def test_an_unclear_axis_of_time_is_asked_about():
    noise = without(SWINGS, "next_obs") | {"obs": np.random.default_rng(0).normal(size=(4, 30, 2))}
    with pytest.raises(npalp.InputError, match="time_axis=0"):
        npalp.read(noise)
    np.testing.assert_array_equal(npalp.read(noise, time_axis=1).state, np.concatenate(noise["obs"]))


def test_a_long_table_is_shown_how_to_widen():
    long = CLEAN.melt("Time", var_name="TagName", value_name="Value")
    with pytest.raises(npalp.InputError, match="long table") as caught:
        read_steps(long)
    assert read_steps(eval(str(caught.value).partition("first: ")[2], {"frame": long})) == true_steps(CLEAN)


@pytest.mark.parametrize("name", ["not_terminal", "notdone", "non_terminal", "continues"])
def test_an_inverted_flag_is_honoured(name):
    columns = without(FLAT, "terminated") | {name: ~FLAT["terminated"]}
    assert_is_swings(npalp.read(columns, time_limit=0))
    assert_is_swings(npalp.read(columns, time_limit=0, terminal=name))


@pytest.mark.parametrize("name", ["masks", "discount"])
def test_what_may_be_an_inverted_flag_is_asked_about(name):
    columns = without(FLAT, "terminated") | {name: 1.0 - FLAT["terminated"]}
    with pytest.raises(npalp.InputError, match=f"terminal='{name} == 0'"):
        npalp.read(columns)
    assert_is_swings(npalp.read(columns, terminal=f"{name} == 0"))


def test_masks_and_bookkeeping_do_not_join_the_state():
    names = "obs_presence", "obs_mask", "possible_actions_mask", "step_type", "sequence_number", "value"
    beside = {prefix + name: np.ones(120) for name in names for prefix in ("", "next_")}
    assert_is_swings(npalp.read(FLAT | beside))


@pytest.mark.parametrize("keys", [("obs.row", "obs.remaining_time"), ("obs_row", "obs_col")])
def test_a_place_or_a_nested_time_is_part_of_the_state(keys):
    assert_is_swings(
        npalp.read(without(FLAT, "obs", "next_obs") | dict(zip(keys, FLAT["obs"].T, strict=True)))
    )


def test_the_last_row_of_rlds_is_only_a_successor():
    def padded(name, last):
        return np.concatenate(np.concatenate([SWINGS[name], last[:, -1:]], axis=1))

    last = np.arange(124) % 31 == 30
    steps = {name: padded(name, 0 * SWINGS[name]) for name in ("action", "reward")}
    steps |= {"observation": padded("obs", SWINGS["next_obs"]), "is_first": np.roll(last, 1), "is_last": last}
    assert_is_swings(npalp.read(steps | {"is_terminal": last}))
    cut = npalp.read(steps | {"is_terminal": last & False})
    assert (cut.next_state.tolist(), cut.terminal.any()) == (FLAT["next_obs"].tolist(), False)
    on_arrival = steps | {"is_terminal": last, "reward": np.roll(steps["reward"], 1)}
    with pytest.raises(npalp.InputError, match="reward='next_reward'"):
        npalp.read(on_arrival)
    assert_is_swings(npalp.read(on_arrival, reward="next_reward"))
