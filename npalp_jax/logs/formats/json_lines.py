"""JSON Lines: an object a row, or RLlib's batches."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from npalp_jax.errors import InputError
from npalp_jax.logs.formats.frames import from_arrow, leaves, typed
from npalp_jax.logs.formats.streams import decode
from npalp_jax.logs.limits import PICKLE_ADVICE, Budget, check_size
from npalp_jax.logs.table import Table

WINDOWS, WINDOW_BYTES = 32, 4096  # of the sample that gives the keys and their types


def read_json_lines(text: pa.Buffer) -> Table:
    check_size(size=2 * len(text))  # a digit and a comma become eight bytes, but names take room too
    parsed = _with_sampled_keys(text)
    table = _line_by_line(text) if parsed is None else from_arrow("JSON Lines", parsed)
    if "type" in table.names and table.fetch(["type"])[0][0].as_py() in ("SampleBatch", "MultiAgentBatch"):
        return _unbatched(table)

    def place(row: int) -> str:
        return f"row {row + 1} (line {next(itertools.islice(_lines(text), row, None), ('?',))[0]})"

    table.place = place
    return table


def _with_sampled_keys(text: pa.Buffer) -> pa.Table | None:
    """Parse with Arrow, held to the keys of a sample: left alone, it gives each new key a whole column."""
    stream, lines = io.BufferedReader(pa.BufferReader(text)), []
    for start in range(0, len(text), len(text) // WINDOWS + 1):
        if start > stream.tell():
            stream.seek(start)
            stream.readline()
        lines += stream.readlines(WINDOW_BYTES)
    sample = b"".join(lines)
    keys = re.findall(rb'"([^"]*)"\s*:', sample)
    if len(set(keys)) <= 100 + 10 * len(keys) / len(lines):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            schema = pyarrow.json.read_json(pa.BufferReader(sample)).schema
            known = pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error")
            return pyarrow.json.read_json(pa.BufferReader(text), parse_options=known)
    return None


def _lines(text: pa.Buffer) -> Iterator[tuple[int, bytes]]:
    lines = enumerate(io.BytesIO(text), 1)
    return ((number, line) for number, line in lines if line.strip())


def _line_by_line(text: pa.Buffer) -> Table:
    """Take columns of mixed types and rare keys, and name a bad line. Only a column in use is filled out."""
    columns: dict[str, tuple[list[int], list[Any]]] = {}
    rows, budget = 0, Budget()
    for rows, (number, line) in enumerate(_lines(text), 1):
        try:
            record = json.loads(decode(line))
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"line {number} is not JSON: {getattr(error, 'msg', error)}") from error
        if not isinstance(record, dict):
            raise InputError(f"line {number} is not a JSON object")
        for name, value in leaves(record):
            places, values = columns.setdefault(name.strip(), ([], []))
            places.append(rows - 1)
            values.append(value)

    def fetch(names: list[str]) -> list[pa.Array]:
        budget.spend(size=8 * rows * len(names))
        present = (dict(zip(*columns[name], strict=True)) for name in names)
        return [typed(list(map(cells.get, range(rows)))) for cells in present]

    rare = [name for name, (places, _) in columns.items() if 2 * len(places) < rows]
    return Table("JSON Lines", list(columns), fetch, costly=rare)


def _unbatched(table: Table) -> Table:
    """Make a row of each step of RLlib's batches."""
    names = [name for name in table.names if name not in table.costly]
    batches = dict(zip(names, table.fetch(names), strict=True))
    if "obs" not in batches or not pa.types.is_list(batches["obs"].type):
        raise InputError(f"RLlib has packed the observations as pickles, or by agent; {PICKLE_ADVICE}")
    steps = {name: pc.list_flatten(cells) for name, cells in batches.items() if pa.types.is_list(cells.type)}
    whole = {name: column for name, column in steps.items() if len(column) == len(steps["obs"])}
    return from_arrow("RLlib JSON", pa.table(whole))
