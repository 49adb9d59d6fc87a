"""From a column's cells, which may be text or lists, to numbers."""

import contextlib
import math
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from npalp_jax.logs.limits import PICKLE_ADVICE, check_size
from npalp_jax.logs.options import option

Cells: TypeAlias = Any  # a NumPy array of numbers [n, ...], or an Arrow array

MISSING = ("", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null")
TRUE, FALSE = ("true", "t", "yes", "y", "on"), ("false", "f", "no", "n", "off")
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)$"
INTEGER = r"^-?\d{1,18}$"
VECTOR = r"^(\[|\(.*,|\w+\(\[)"
GROUPED = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})+"  # by a mark for thousands
# What historians and spreadsheets write in place of a value.
STATUS = (
    r"^(bad\b.*|i/?o\b.*|.*(fail(ed|ure)?|\bfault|error)|.*timed? ?out.+|.+ timed? ?out|(no ?)?comms?\b.*"
    r"|scan off|pt created|no[ _]?(data|sample|result|value|signal|comm)s?|.*not? connect.*|disconnected"
    r"|intf shut|(arc )?off-?line|err|invalid.*|uncertain.*|questionable|undefined|missing|unit down"
    r"|(over|under|out of) ?(range|serv.*)|#\S+[!?]|[?*#]+|-{3,}|\[-\d+\].*)$"
)
RARE_STATUS = ("shutdown", "timeout", "configure", "unknown")  # which could name an action too
PACKED_PICKLE = "BCJNG"  # how RLlib's base64 of an LZ4 frame starts


class BadCell(Exception):
    """A cell that may be a number in another spelling, so that dropping it would bias the log."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = int(row), problem


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray) and str(cells.type) in ("string", "large_string", "string_view")


def is_temporal(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray) and pa.types.is_temporal(cells.type)


def is_status(text: pa.Array) -> pa.Array:
    return pc.match_substring_regex(text, STATUS, ignore_case=True).fill_null(False)


def decoded(cells: Cells) -> Cells:
    """Expand a dictionary-encoded column, unless that would pass the limit."""
    if isinstance(cells, np.ndarray) or not pa.types.is_dictionary(cells.type):
        return cells
    cells = _whole(cells)
    if is_text(cells.dictionary):
        check_size(size=pc.sum(pc.binary_length(cells.dictionary).take(cells.indices)).as_py() or 0)
        return cells.dictionary.cast(pa.large_string()).take(cells.indices)
    return cells.dictionary_decode()


def words(cells: Cells) -> pa.Array:
    """Return text cells trimmed, with nulls for the missing ones."""
    text = pc.utf8_trim_whitespace(_whole(cells.cast(pa.large_string())))
    if (pc.min(pc.binary_length(text)).as_py() or 0) > max(map(len, MISSING)):
        return text
    return pc.if_else(_among(pc.utf8_lower(text), MISSING), None, text)


def distinct_words(cells: Cells) -> tuple[pa.Array, pa.Array]:
    """Return `words` of the distinct cells, and each row's place among them."""
    encoded = _whole(pc.dictionary_encode(cells))
    return words(encoded.dictionary), encoded.indices


def holds_labels(cells: Cells) -> bool:
    """Tell words from a column of numbers with a few bad cells."""
    if not is_text(cells):
        return False
    distinct = pc.utf8_lower(words(pc.unique(cells)).drop_null())
    distinct = distinct.filter(pc.invert(pc.or_(is_status(distinct), _among(distinct, RARE_STATUS))))
    numeric = pc.match_substring_regex(distinct, rf"^[-+\x{{2212}}]?[\d.,]+(e[-+]?\d+)?$|{VECTOR}")
    return not pc.any(numeric).as_py() and pc.all(_among(distinct, ("true", "false"))).as_py() is False


def to_numbers(cells: Cells, decimal: str | None = ".") -> tuple[np.ndarray, np.dtype]:
    """Return an array [n, ...] with NaN for empty cells and words, and the dtype of the other cells.

    With no `decimal`, the mark is a point, and cells that could also be read with a comma are refused.
    """
    if isinstance(cells, np.ndarray):
        return cells, cells.dtype
    kind = cells.type
    if is_text(cells):
        plain = _cast(cells)
        is_plain = plain is not None and (decimal == "." or pa.types.is_integer(plain.type))
        return to_numbers(plain) if is_plain else _from_text(words(cells), decimal)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return _from_lists(_whole(cells), decimal)
    if isinstance(kind, pa.FixedShapeTensorType):
        return to_numbers(_whole(cells).to_numpy_ndarray())
    if pa.types.is_decimal(kind) or pa.types.is_null(kind):
        cells, kind = cells.cast(pa.float64()), pa.float64()
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        raise BadCell(0, f"holds {kind}, not a number")
    dtype = np.dtype(kind.to_pandas_dtype())
    if cells.null_count and dtype.kind != "f":
        cells = cells.cast(pa.float64(), safe=False)
    return cells.to_numpy(zero_copy_only=False), dtype


def _whole(cells: Cells) -> pa.Array:
    if not isinstance(cells, pa.ChunkedArray):
        return cells
    return cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks()


def _among(text: pa.Array, choices: tuple[str, ...]) -> pa.Array:
    return pc.is_in(text, pa.array(choices, text.type))


def _from_lists(lists: pa.Array, decimal: str | None) -> tuple[np.ndarray, np.dtype]:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    filled = np.flatnonzero(lengths)
    if not len(filled):
        return to_numbers(pa.nulls(len(lists)))
    width = int(lengths[filled[0]])
    if (lengths[filled] != width).any():
        width = int(np.median(lengths[filled][: len(filled) - 1 | 1]))
        row = filled[(lengths[filled] != width).argmax()]
        raise BadCell(row, f"holds {lengths[row]} numbers, where other rows hold {width}")
    try:
        flat, dtype = to_numbers(decoded(lists.flatten()), decimal)
    except BadCell as bad:
        raise BadCell(filled[bad.row // width], bad.problem) from None
    values = flat.reshape(len(filled), width, *flat.shape[1:])
    if len(filled) == len(lists):
        return values, dtype
    shape = (len(lists), *values.shape[1:])
    check_size(size=8 * math.prod(shape))
    padded = np.full(shape, np.nan)
    padded[filled] = values
    return padded, dtype


def _cast(text: Cells) -> Cells | None:
    """Take the quick way with text that is all plain numbers."""
    for kind in (pa.int64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            text[:64].cast(kind)  # a failed cast is slow, so try a few cells first
            return text.cast(kind)
    return None


def _from_text(text: pa.Array, decimal: str | None) -> tuple[np.ndarray, np.dtype]:
    present = text.drop_null()
    if _fit(present[:16], VECTOR).true_count > len(present[:16]) / 2:
        vectors = pc.if_else(_fit(text, VECTOR), text, None)
        return _from_lists(_split_vectors(vectors, vectors.drop_null()[0].as_py(), decimal), ".")
    if decimal is None:
        _refuse_unclear_points(text)
    if decimal != "," and (numbers := _cast(text)) is not None:
        return to_numbers(numbers)

    plain = pc.replace_substring(pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), "\N{MINUS SIGN}", "-")
    mark = {".": "[,' ]", ",": "[.' ]", None: "[' ]"}[decimal]
    if (grouped := _fit(plain, rf"^{GROUPED.format(mark)}([{decimal or '.'}]\d+)?$")).true_count:
        plain = pc.if_else(grouped, pc.replace_substring_regex(plain, mark, ""), plain)
    spelled = plain
    if decimal == ",":  # a point that is left is a mistake, and may not pass as a decimal mark
        plain = pc.replace_substring(pc.replace_substring(plain, ".", "?"), ",", ".")
    true, numeric = _among(plain, TRUE), _fit(plain, NUMBER)
    flags = pc.or_(true, _among(plain, FALSE))
    unclear = pc.and_not(
        _fit(spelled, rf"^[-+]?[.,]?\d[\d.,' ]*(e[-+]?\d+)?$|^{PACKED_PICKLE.lower()}"), numeric
    )
    if unclear.true_count:
        row = pc.index(unclear, True).as_py()
        raise BadCell(row, _complaint(text[row].as_py(), decimal))
    if flags.true_count:
        others = pc.and_not(numeric, _fit(plain, r"^[01](\.0*)?$"))
        if not numeric.true_count:
            return to_numbers(pc.if_else(flags, true, None))
        if not others.true_count:
            plain, numeric = (
                pc.if_else(flags, true.cast(pa.int8()).cast(plain.type), plain),
                pc.or_(flags, numeric),
            )
        elif 2 * flags.true_count > len(present):
            row = pc.index(others, True).as_py()
            raise BadCell(row, f"must be true or false, but is {text[row].as_py()[:40]!r}")
    plain = pc.if_else(numeric, plain, None)
    whole = pc.all(pc.match_substring_regex(plain, INTEGER)).as_py()
    return to_numbers(plain.cast(pa.int64() if whole else pa.float64()))


def _fit(text: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(text, pattern).fill_null(False)


def _refuse_unclear_points(text: pa.Array) -> None:
    """Where 1.063 stands beside 987 and nothing has other decimals, the point may group thousands."""
    grouped = _fit(text, f"^{GROUPED.format('[.]')}$")
    if (
        0 < grouped.true_count == _fit(text, r"\d[.]|[.]\d").true_count
        and _fit(text, r"^-?\d{2,3}$").true_count
    ):
        row = pc.index(grouped, True).as_py()
        raise BadCell(
            row,
            f"is {text[row].as_py()!r} among whole numbers. If the point groups thousands, pass "
            f"{option('decimal', ',')}; if it is the decimal mark, pass {option('decimal', '.')}",
        )


def _split_vectors(text: pa.Array, first: str, decimal: str | None) -> pa.Array:
    """Split cells such as [1, 2], (1, 2), [1. 2.] and array([1, 2]) into lists of words."""
    check_size(size=12 * text.nbytes)
    if "(" in first:
        text = pc.replace_substring_regex(text, r"dtype=[\w.]+|[\w.]*\(|\)", "")
    if decimal == ",":
        spaced = pc.match_substring_regex(text, r"^[^.]*[\d,][ ;][^.]*$")
        text = pc.if_else(spaced, pc.replace_substring_regex(text, r"(\d),(\d)", r"\1.\2"), text)
    text = pc.ascii_trim_whitespace(_blanked(text))
    return pc.ascii_split_whitespace(pc.if_else(pc.equal(text, ""), None, text))


def _blanked(text: pa.LargeStringArray) -> pa.Array:
    """Turn brackets and separators into spaces, in one pass over the bytes."""
    valid, offsets, letters = text.buffers()
    blanked = pa.py_buffer(letters.to_pybytes().translate(bytes.maketrans(b"[],;", b"    ")))
    return pa.Array.from_buffers(text.type, len(text), [valid, offsets, blanked], offset=text.offset)


def _complaint(cell: str, decimal: str | None) -> str:
    if cell.startswith(PACKED_PICKLE):
        return f"holds one of RLlib's packed pickles; {PICKLE_ADVICE}"
    other = "." if decimal == "," else ","
    could_be_number = other in cell and cell.lstrip("+-").replace(other, "", 1).isdigit()
    advice = f"; if {other!r} is the decimal mark, pass {option('decimal', other)}" if could_be_number else ""
    if could_be_number and decimal is None:
        advice += f"; if it groups thousands, pass {option('decimal', '.')}"
    return f"is {cell[:40]!r}, which is not a number{advice}"
