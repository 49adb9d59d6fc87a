"""Tables that come with types: Parquet, Arrow and data frames."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet

from npalp_jax.errors import InputError
from npalp_jax.logs.cells import Cells
from npalp_jax.logs.limits import Budget, check_size
from npalp_jax.logs.table import Table


def flattened(table: pa.Table) -> pa.Table:
    """Make a column of each field of a nested one, named outer.inner."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def from_arrow(kind: str, table: pa.Table) -> Table:
    table = flattened(table)
    names = [name.strip() for name in table.column_names]
    columns = dict(zip(names, table.columns, strict=True))
    return Table(kind, names, lambda wanted: [columns[name] for name in wanted])


def read_parquet(path: Path) -> Table:
    metadata = pyarrow.parquet.read_metadata(path)
    check_size(rows=metadata.num_rows)
    stored_columns = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    # Left encoded, so that one long text repeated on every row is measured before it is copied.
    texts = [leaf.path for leaf in stored_columns if leaf.physical_type == "BYTE_ARRAY"]
    with pyarrow.parquet.ParquetFile(path, metadata=metadata) as file:
        stored = flattened(file.schema_arrow.empty_table()).schema
    names = [name.strip() for name in stored.names]
    spelling, budget = dict(zip(names, stored.names, strict=True)), Budget()

    def fetch(wanted: list[str]) -> list[Cells]:
        wanted = [spelling[name] for name in wanted]
        prefixes = tuple(name + "." for name in wanted)
        for index, leaf in enumerate(stored_columns):
            if (leaf.path + ".").startswith(prefixes):
                budget.spend(size=_unpacked_size(metadata, index))
        with pyarrow.parquet.ParquetFile(
            path, metadata=metadata, read_dictionary=texts, memory_map=True
        ) as file:
            table = flattened(file.read(wanted))
        return [table[name] for name in wanted]

    readings = [f.name.strip() for f in stored if pa.types.is_floating(f.type) or pa.types.is_nested(f.type)]
    return Table("Parquet", names, fetch, costly=readings)


def _unpacked_size(metadata: Any, column: int) -> int:
    width = max(8, metadata.schema.column(column).length)
    chunks = [metadata.row_group(group).column(column) for group in range(metadata.num_row_groups)]
    return sum(max(chunk.total_uncompressed_size, width * chunk.num_values) for chunk in chunks)


def load_arrow(path: Path, kind: str, budget: Budget, wanted: Iterable[str] | None = None) -> pa.Table:
    """Read the wanted columns of a whole Arrow or Parquet file, if their size is within the budget."""
    dataset = pyarrow.dataset.dataset(path.resolve(), format=kind)
    fields = [field for field in dataset.schema if wanted is None or field.name in wanted]
    rows = dataset.count_rows(use_threads=False)
    budget.spend(rows, rows * sum(_row_size(field.type) for field in fields))
    table = dataset.to_table([field.name for field in fields], use_threads=False)
    return flattened(table)


def _row_size(kind: pa.DataType) -> int:
    inner = sum(_row_size(kind.field(index).type) for index in range(kind.num_fields))
    return getattr(kind, "list_size", 1) * max(8, inner)


def read_arrow_stream(path: Path, budget: Budget) -> Table:
    """Read Arrow's streaming format, which gives no sizes in advance."""
    batches = []
    with pa.ipc.open_stream(pa.memory_map(str(path))) as reader:
        for batch in reader:
            budget.spend(len(batch), batch.nbytes)
            batches.append(batch)
        return from_arrow("Arrow", pa.Table.from_batches(batches, reader.schema))


def leaves(record: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def typed(values: Any) -> pa.Array:
    """Convert Python objects. A mixture becomes text, in which a bad cell can be named."""
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError, TypeError):
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        return pa.array([None if value is None else str(value) for value in plain], pa.large_string())


def from_memory(source: Any) -> Table:
    """Take a pandas frame, a mapping of names to arrays, or any frame that exports to Arrow."""
    if isinstance(source, pd.DataFrame):
        pairs = [(_spelled(name), column) for name, column in source.items()]
        index = source.index
        spare = "time" if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
        for level, name in enumerate(index.names):
            if (name := name or spare) and name not in source.columns:
                pairs.append((_spelled(name), index.get_level_values(level)))
    elif isinstance(source, Mapping):
        pairs = [(name.strip(), column) for name, column in leaves(source)]
    elif isinstance(source, np.ndarray) and source.ndim == 2:
        pairs = [(str(place), column) for place, column in enumerate(source.T)]
    elif hasattr(source, "__arrow_c_stream__"):
        return from_arrow("data frame", pa.table(source))
    else:
        raise InputError(f"a log is a path, a data frame or a mapping of arrays, not {type(source).__name__}")
    pairs = [inner for name, column in pairs for inner in _fields(name, column)]
    columns = dict(pairs)
    names = [name for name, _ in pairs]
    table = Table("data frame", names, lambda wanted: [as_cells(name, columns[name]) for name in wanted])
    table.arrays = {name for name in names if hasattr(columns[name], "shape")}
    table.shape = lambda name: tuple(columns[name].shape)
    return table


def _spelled(name: Any) -> str:
    return (
        ".".join(str(part) for part in name if part != "") if isinstance(name, tuple) else str(name).strip()
    )


def _fields(name: str, column: Any) -> list[tuple[str, Any]]:
    """Split a column whose cells are dictionaries."""
    if isinstance(column, pd.Series | list) and isinstance(next(iter(column), None), Mapping):
        rows = [dict(leaves(cell, name + ".")) if isinstance(cell, Mapping) else {} for cell in column]
        return [(inner, [row.get(inner) for row in rows]) for inner in rows[0]]
    return [(name, column)]


def as_cells(name: str, column: Any) -> Cells:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if not isinstance(column, list | tuple | pd.Series | pd.Index):
        column = np.asarray(column)
    if not getattr(column, "ndim", 1):
        raise InputError(f"{name!r} is one value, not a column")
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        view = np.asarray(column).view()
        view.flags.writeable = False  # so that the result is a copy
        return view
    if isinstance(column, np.ndarray) and column.dtype.kind in "SU":
        return typed(column.astype(str).tolist())
    return typed(column)
