"""Tables, from a file or in memory: spellings, formats, bad cells and limits."""

import bz2
import gzip
import lzma
import tracemalloc
import zipfile

import chex
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import npalp_jax as npalp
from npalp_jax.logs import limits
from npalp_jax.logs.formats import streams
from tests.problems import PLANT

CLEAN = """episode,step,state_0,state_1,action,reward,terminal
0,0,0.5,1.25,0,1.5,False
0,1,1.5,2.25,2,2.5,False
1,0,50.5,3.25,3,3.5,False
1,1,51.5,4.25,0,-4.5,True
"""


@pytest.fixture
def frame(saved):
    return pd.read_csv(saved(CLEAN))


def assert_is_clean(data):
    assert data.state.tolist() == [[0.5, 1.25], [50.5, 3.25], [51.5, 4.25]]
    assert data.next_state.tolist()[:2] == [[1.5, 2.25], [51.5, 4.25]]
    assert (data.action.tolist(), data.action.dtype.kind) == ([0, 3, 0], "i")
    assert data.reward.tolist() == [1.5, 3.5, -4.5]
    assert data.terminal.tolist() == [False, False, True]
    assert (data.episode.tolist(), data.notes.dropped_rows) == ([0, 1, 1], 1)


def each_line(change):
    return "".join(change(line) + "\n" for line in CLEAN.splitlines())


SPELLINGS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "savetxt": "# " + CLEAN.replace(",", " "),
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("\n", "\n,,,,,,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "upper case": CLEAN.upper(),
    "yes and no": CLEAN.replace("True", "yes").replace("False", "No"),
    "title": "Rig 3, shift A\nexported 2024-01-02\n\n" + CLEAN,
    "units": CLEAN.replace("\n", "\n-,-,m,1/s,,[J],\n", 1),
    "title as wide": "a,b,c,d,e,f,g\n" + CLEAN,
    "aligned": each_line(lambda line: "".join(cell.rjust(9) for cell in line.split(","))),
    "padded title": "Rig;3;;;;;\n" + CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quotes": each_line(lambda line: '"' + line.replace(",", '", "') + '"'),
    "trailing separators": each_line(lambda line: line + "," * line[0].isdigit()),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
    "gzip": gzip.compress(CLEAN.encode()),
    "bzip2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zstd": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
}


@pytest.mark.core
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_csv_in_any_spelling_gives_the_clean_result(saved, spelling):
    assert_is_clean(npalp.read(saved(SPELLINGS[spelling])))


def test_other_encodings_and_unclear_commas_need_their_option(saved):
    with pytest.raises(npalp.InputError, match="encoding="):
        npalp.read(path := saved(CLEAN.encode("utf-16")))
    assert_is_clean(npalp.read(path, encoding="utf-16"))
    with pytest.raises(npalp.InputError, match=r"row 1 \(line 2\).*'1,250'.*decimal=','"):
        npalp.read(path := saved("state;action;reward\n1,250;0;1\n2,500;0;1\n"))
    assert npalp.read(path, decimal=",").state.tolist() == [1.25]


WRITERS = {
    "log.parquet": lambda frame, path: frame.to_parquet(path),
    "log.arrow": lambda frame, path: frame.to_feather(path),
    "log.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "log.jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "log.csv.zip": lambda frame, path: frame.to_csv(path),
    "log.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("cell", [None, list, np.array], ids=["numbers", "lists", "arrays"])
def test_each_format_takes_numbers_or_vectors(frame, tmp_path, name, cell):
    if cell:
        frame["obs"] = [cell(pair) for pair in zip(frame.pop("state_0"), frame.pop("state_1"), strict=True)]
    WRITERS[name](frame, tmp_path / name)
    assert_is_clean(npalp.read(tmp_path / name))
    assert_is_clean(npalp.read(frame))


@pytest.mark.parametrize("name", ["log.parquet", "log.jsonl"])
def test_nested_cells_keep_their_key_order(frame, tmp_path, name):
    frame["obs"] = [
        {"z": z, "a": [a]} for z, a in zip(frame.pop("state_0"), frame.pop("state_1"), strict=True)
    ]
    WRITERS[name](frame, tmp_path / name)
    for source in (tmp_path / name, frame):
        assert_is_clean(data := npalp.read(source))
        assert data.notes.state_names == ("obs.z", "obs.a[0]")


def test_frames_of_other_kinds_are_read_and_never_shared(frame):
    for source in (frame.set_index(["episode", "step"]), frame.convert_dtypes(), pa.table(frame)):
        assert_is_clean(npalp.read(source))
    columns = {name: np.arange(3.0) for name in ("state", "action", "reward")}
    data = npalp.read(columns)
    data.state[:] = data.reward[:] = 9
    assert columns["state"].tolist() == columns["reward"].tolist() == [0, 1, 2]
    assert data.next_state.tolist() == [1, 2]


def test_bookkeeping_never_becomes_a_feature(frame):
    for name in (
        "Unnamed: 0",
        "id",
        "state_id",
        "obs_time",
        "obstacle",
        "action_prob",
        "action_mean",
        "state_value",
        "episode_return",
    ):
        frame[name] = [7, 3, 9, 1]
    assert_is_clean(npalp.read(frame[frame.columns[::-1]]))
    with pytest.raises(npalp.InputError, match=r"state= \(--state\), from among Angle \(rad\); the reward"):
        npalp.read(PLANT | {"serial_id": [4, 9, 1, 3]}, action="u")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("3.5", "nan"), r"row 3 \(line 4\), column 'reward' is empty or NaN"),
        (
            "Title\n\n" + CLEAN.replace("\n1,0,50.5", "\n\n1,0,5O.5"),
            r"row 3 \(line 7\), column 'state_0' is '5O.5'",
        ),
        (CLEAN.replace("2.25", ""), r"row 2 \(line 3\), column 'state_1' is empty"),
        (CLEAN.replace("3,3.5", "x,3.5"), "row 3 .*column 'action' is 'x'"),
        (CLEAN.replace("3,3.5", ","), "row 3 .*is empty"),
        (CLEAN.replace("True", "2"), "row 4 .*column 'terminal'"),
        (CLEAN.replace("\n1,0", "\n,0"), "row 3 .*column 'episode' is empty"),
        (CLEAN.replace("state_1", "state_0"), "2 columns are named 'state_0'"),
        (CLEAN[:-12], "line 5 has 5 cells, but the header has 7"),
        (CLEAN.replace(".", ","), "line 2 has 10 cells.*decimal commas"),
        (CLEAN.split("\n")[0], "empty"),
        ("", "empty"),
        ('state,action,reward,note\n1,0,1,a\n2,0,1,"b\n3,0,1,c\n4,0,1,d\n', "row 2 opens a quote"),
        ("1,2,3\n4,5,6\n", "add a header"),
        ('obs,action,reward\n"[1,2]",0,1\n"[1]",0,1\n"[3,4]",0,1', "row 2 .*holds 1 numbers"),
        (
            '{"obs":1,"action":0,"reward":1}\n\n{"obs":"x","action":0,"reward":1}',
            r"row 2 \(line 3\), column 'obs'",
        ),
        ('{"obs":1,"action":0,"reward":1}\n{"obs":2,"act', "line 2 is not JSON"),
        ('{"type":"SampleBatch","obs":"BCJNGGhA","actions":[0]}', "pickle.*numpy.savez"),
        (b"\x80\x04\x95 and so on", "pickle.*numpy.savez"),
        (gzip.compress(CLEAN.encode())[:-20], "cut off"),
        (b"PAR1 and no more", "cut off"),
    ],
)
def test_a_bad_file_names_the_place_and_the_cause(saved, content, message):
    with pytest.raises(npalp.InputError, match=f"log.csv: .*{message}"):
        npalp.read(saved(content))


def test_rllib_batches_become_steps(saved):
    line = '{"type":"SampleBatch","obs":[[1],[2]],"new_obs":[[2],[3]],"actions":[0,1],'
    line += '"rewards":[5,6],"dones":[false,true]}'
    data = npalp.read(saved(line, "log.json"))
    chex.assert_trees_all_equal(data.next_state, np.array([[2], [3]]))
    assert (data.reward.tolist(), data.terminal.tolist()) == ([5, 6], [False, True])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("limit", ["MAX_ROWS", "MAX_BYTES"])
def test_each_format_has_the_limits(frame, tmp_path, monkeypatch, name, limit):
    WRITERS[name](frame, tmp_path / name)
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(npalp.InputError, match="over the limit"):
        npalp.read(tmp_path / name)


def test_packed_text_past_the_limit_is_refused_unparsed(saved, monkeypatch):
    monkeypatch.setattr(streams, "MOST_HELD", 10)
    assert_is_clean(npalp.read(saved(SPELLINGS["gzip"])))
    monkeypatch.delattr(pa.csv, "read_csv")
    million = gzip.compress(b"0,0,0\n" * 1_000_000)
    with pytest.raises(npalp.InputError, match="limit of 20,000,000 rows"):
        npalp.read(saved(gzip.compress(b"state,action,reward\n") + million * 1000))


@pytest.mark.parametrize("every", [1, 40])
def test_json_with_ever_new_keys_takes_memory_in_proportion(saved, every):
    lines = (
        f'{{"obs":{row},"action":0,"reward":0,"info":{{"k{row // every}":1}}}}\n' for row in range(20_000)
    )
    path, pool, before = (
        saved("".join(lines)),
        pa.proxy_memory_pool(pa.default_memory_pool()),
        pa.default_memory_pool(),
    )
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        assert len(npalp.read(path).state) == 19_999
        assert tracemalloc.get_traced_memory()[1] + pool.max_memory() < 40 * path.stat().st_size
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(before)


def test_a_zip_that_unpacks_without_bound_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "log.zip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("log.csv", CLEAN)
    with pytest.raises(npalp.InputError, match="stored or deflated"):
        npalp.read(tmp_path / "log.zip")
