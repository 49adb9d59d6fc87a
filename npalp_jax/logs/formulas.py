"""A reward or a flag computed from the columns. Formulas run in simpleeval, never in Python's eval."""

import ast
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd
import simpleeval

from npalp_jax.data.angles import wrap
from npalp_jax.errors import InputError
from npalp_jax.logs import cells
from npalp_jax.logs.roles import Formula
from npalp_jax.logs.table import Table, folded

ARITHMETIC = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.Mod: "mod",
    ast.USub: "negative",
    ast.UAdd: "positive",
}
LOGIC = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
}
UNARY = ("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "sign", "floor")
CONSTANTS = {"pi": math.pi, "true": True, "false": False}
MISUSE = TypeError, ValueError, IndexError, OverflowError, RecursionError, MemoryError

Operations = Mapping[Any, Callable[..., Any]]


def arithmetic(xp: ModuleType) -> Operations:
    return {node: _of_numbers(xp, getattr(xp, name)) for node, name in ARITHMETIC.items()}


def functions(xp: ModuleType) -> Operations:
    def unary(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda x, /: function(xp.asarray(x, float))  # a second argument would be NumPy's `out`

    return {
        **{name: unary(getattr(xp, name)) for name in UNARY},
        "atan2": lambda y, x: xp.arctan2(y, x),
        "min": lambda x, y, *more: functools.reduce(xp.minimum, (x, y, *more)),
        "max": lambda x, y, *more: functools.reduce(xp.maximum, (x, y, *more)),
        "clip": lambda x, low, high: xp.clip(x, low, high),
        "where": lambda condition, x, y: xp.where(condition, x, y),
        "wrap": _of_numbers(xp, wrap),
    }


def _of_numbers(xp: ModuleType, function: Callable[..., Any]) -> Callable[..., Any]:
    """Count true as 1, as Python does and NumPy does not."""
    return lambda *operands: function(*(xp.asarray(operand, float) for operand in operands))


class Columns(Mapping[str, np.ndarray]):
    """A table's columns in order of time, in any spelling. next_x is x in the next row, or else NaN."""

    def __init__(self, table: Table, rows: np.ndarray, has_successor: np.ndarray) -> None:
        self.table, self.rows, self.has_successor = table, rows, has_successor
        self.used: dict[str, None] = {}
        self.used_next: dict[str, None] = {}
        self.texts: dict[str, None] = {}
        self.compared: set[str] = set()  # the words that the formula looks for

    def __iter__(self) -> Iterator[str]:
        return iter(self.table.names)

    def __len__(self) -> int:
        return len(self.table.names)

    def __getitem__(self, wanted: str) -> np.ndarray:
        if name := self.table.find(wanted):
            return self._column(name, self.used)
        if wanted.lower().startswith("next_") and (name := self.table.find(wanted[5:])):
            following = np.roll(self._column(name, self.used_next), -1, axis=0)
            nothing: Any = np.nan if following.dtype.kind == "f" else ""
            return np.where(self.has_successor, following.T, nothing).T
        raise KeyError(wanted)

    def _column(self, name: str, used: dict[str, None]) -> np.ndarray:
        column = self.table.cells(name)
        used[name] = None
        if cells.holds_labels(column):
            words, places = cells.distinct_words(column)
            readable = words.filter(~np.asarray(cells.is_status(words))).drop_null()
            if not {word.lower() for word in readable.to_pylist()} <= {*cells.TRUE, *cells.FALSE}:
                self.texts[name] = None
                return words.fill_null("").to_numpy(zero_copy_only=False)[np.asarray(places)[self.rows]]
        return self.table.numbers(name)[self.rows].astype(float, copy=False)

    def equal(self, first: Any, second: Any) -> np.ndarray:
        """Compare numbers, or words in any letter case."""
        first, second = (second, first) if isinstance(first, str) else (first, second)
        if not isinstance(second, str):
            is_text = np.asarray(first).dtype == np.asarray(second).dtype == object
            return np.equal(
                *(np.frompyfunc(folded, 1, 1)(side) if is_text else side for side in (first, second))
            )
        word, first = second.strip().casefold(), np.atleast_1d(first)
        self.compared.add(word)
        if first.dtype == object:
            places, words = pd.factorize(first)
            # A single letter keeps its case where the column has it in that case.
            fits = np.array([folded(one) == folded(second.strip()) for one in words])
            found = (fits if fits.any() else np.array([one.casefold() == word for one in words]))[places]
            held = f"holds {', '.join(map(repr, sorted(filter(None, words))[:12]))}"
        else:
            found, held = (
                first == (1 if word in cells.TRUE else 0 if word in cells.FALSE else np.nan),
                "holds numbers",
            )
        if not found.any() and (first.dtype == object or word not in (*cells.TRUE, *cells.FALSE)):
            raise InputError(
                f"the word {second!r} never occurs in the column it is compared with, which {held}"
            )
        return found

    def unreadable(self, name: str) -> np.ndarray:
        """Mark the table's rows in which a column has a status that the formula does not look for."""
        words, places = cells.distinct_words(self.table.cells(name))
        asked = [str(word).casefold() in self.compared for word in words.to_pylist()]
        # A function's comparisons are not seen, and it may look for a status.
        return (np.asarray(cells.is_status(words)) & ~np.array(asked) & bool(self.compared))[
            np.asarray(places)
        ]


def compute(formula: Formula, columns: Columns, role: str) -> np.ndarray:
    """Return one number per row."""
    source = formula.source
    operators: dict[Any, Any] = {
        **arithmetic(np),
        **LOGIC,
        ast.Eq: columns.equal,
        ast.NotEq: lambda *sides: ~columns.equal(*sides),
    }
    with np.errstate(all="ignore"):
        try:
            result = np.asarray(
                evaluate(source, columns.__getitem__, operators, functions(np))
                if isinstance(source, str)
                else source(columns)
            )
        except KeyError as error:
            raise InputError(f"the {role} needs a column {error}. {columns.table.contents()}") from error
    rows = len(columns.rows)
    if result.dtype.kind not in "biuf" or result.size not in (1, rows):
        raise InputError(
            f"the {role}, {formula}, must give one number per row, not {result.dtype} {result.shape}"
        )
    return np.broadcast_to(result.reshape(-1), rows).copy()


def evaluate(text: str, column: Callable[[str], Any], operators: Operations, known: Operations) -> Any:
    """Compute a formula. `column` gives an array [n, ...] for a name, or raises KeyError."""
    quoted = re.findall(r"`([^`]*)`", text)

    def spelled(node: ast.expr) -> str:
        """A dot is part of a name, as in TIC101.PV, and never reaches an attribute."""
        if isinstance(node, ast.Attribute):
            return f"{spelled(node.value)}.{node.attr}"
        if not isinstance(node, ast.Name):
            raise SyntaxError("a dot may stand only inside a column's name")
        return re.sub(r"__(\d+)__", lambda place: quoted[int(place[1])], node.id)

    def name(node: ast.expr) -> Any:
        wanted = spelled(node)
        try:
            values = column(wanted)
        except KeyError:
            if wanted.lower() not in CONSTANTS:
                raise
            return CONSTANTS[wanted.lower()]
        return values.transpose(*range(1, values.ndim), 0)  # so that obs[2] is a component

    evaluator = simpleeval.SimpleEval(operators=dict(operators), functions=dict(known))
    allowed = ast.Constant, ast.UnaryOp, ast.BinOp, ast.Call

    def value(node: ast.expr) -> Any:
        return evaluator.eval(text, node)

    def compare(node: ast.Compare) -> Any:
        pairs = itertools.pairwise(map(value, [node.left, *node.comparators]))
        results = [operators[type(sign)](*pair) for sign, pair in zip(node.ops, pairs, strict=True)]
        return functools.reduce(operators[ast.And], results)

    def component(node: ast.Subscript) -> Any:
        vectors = value(node.value)
        if np.ndim(vectors) < 2:
            raise TypeError("only a column of vectors takes an index")
        return vectors.reshape(-1, vectors.shape[-1])[int(value(node.slice))]

    # No imports or assignments. The rest is simpleeval's, or made to work on whole columns.
    evaluator.nodes = {kind: evaluator.nodes[kind] for kind in allowed} | {
        ast.Name: name,
        ast.Attribute: name,
        ast.Compare: compare,
        ast.Subscript: component,
        ast.BoolOp: lambda node: functools.reduce(operators[type(node.op)], map(value, node.values)),
        ast.IfExp: lambda node: known["where"](value(node.test), value(node.body), value(node.orelse)),
    }
    try:
        plain = re.sub(r"`([^`]*)`", lambda found: f"__{quoted.index(found[1])}__", text.strip())
        tree = ast.parse(plain, mode="eval")
        for node in ast.walk(tree):
            if isinstance(node, ast.Call) and not isinstance(node.func, ast.Name):
                raise SyntaxError("only its own functions can be called")
            if isinstance(node, ast.operator | ast.cmpop | ast.unaryop) and type(node) not in operators:
                raise SyntaxError("its operators are + - * / ** %, comparisons, and, or, not")
        return value(tree.body)
    except InputError:
        raise
    except (simpleeval.InvalidExpression, SyntaxError, *MISUSE) as error:
        raise InputError(f"cannot compute the formula {text!r}: {error}") from error
