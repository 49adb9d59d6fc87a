"""Conditions on a state, such as `temp > 77`, as margins that JAX can differentiate."""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from npalp_jax._util.arrays import as_float
from npalp_jax.errors import InputError
from npalp_jax.logs import formulas
from npalp_jax.logs.formats.frames import from_memory
from npalp_jax.logs.options import option
from npalp_jax.logs.table import COMPONENT, Table

Margin = Callable[[jax.Array], jax.Array]


def places_of(names: Sequence[str]) -> Table:
    """Return a table of one row in which each name holds its place, so that any spelling finds it."""
    places: dict[str, Any] = {}
    for place, name in enumerate(names):
        if (part := COMPONENT.fullmatch(name)) and int(part[2]) == len(places.get(part[1], [[]])[0]):
            places.setdefault(part[1], [[]])[0].append(place)
        else:
            places[name] = [place]
    table = from_memory({name: np.array(place) for name, place in places.items()})
    table.load(table.names)
    return table


def columns_named(names: Sequence[str], wanted: Sequence[str], purpose: str) -> list[int]:
    """Return the places among `names` of these names, patterns or positions."""
    table, found = places_of(names), []
    for name in wanted:
        if name.isdecimal() and name not in names and int(name) < len(names):
            found.append(int(name))
        else:
            found += table.gather(table.select([name], option(purpose)), slice(None)).ravel().tolist()
    return found


def margin_of(text: str, names: Sequence[str]) -> Margin:
    """Return a function of states [n, d] that is above 0 where the condition holds."""
    table = places_of(names)

    def refuse(*_: Any) -> None:
        raise SyntaxError("a condition to avoid compares numbers by < or >, as in 'temp > 77'")

    operators: dict[type, Callable[..., Any]] = {
        **formulas.arithmetic(jnp),
        **dict.fromkeys((ast.Gt, ast.GtE), lambda left, right: left - right),
        **dict.fromkeys((ast.Lt, ast.LtE), lambda left, right: right - left),
        **dict.fromkeys((ast.Eq, ast.NotEq), refuse),
        ast.And: jnp.minimum,
        ast.Or: jnp.maximum,
        ast.Not: jnp.negative,
    }
    functions = {name: f for name, f in formulas.functions(jnp).items() if name not in ("where", "wrap")}

    def column(state: jax.Array, wanted: str) -> jax.Array:
        if (name := table.find(wanted)) is None:
            raise KeyError(wanted)
        return state[:, table.numbers(name)[0]]

    def margin(state: jax.Array) -> jax.Array:
        try:
            found = formulas.evaluate(text, functools.partial(column, state), operators, functions)
        except KeyError as error:
            raise InputError(f"{option('avoid')} needs a state column {error}. {table.contents()}") from error
        if np.shape(found) != state.shape[:1] or not set(text) & set("<>"):
            raise InputError(
                f"{option('avoid')} must compare numbers of the state, as 'temp > 77' does, not {text!r}"
            )
        return jnp.asarray(found)

    return margin


def meets_any(margins: Sequence[Margin], states: np.ndarray) -> np.ndarray:
    """Mark the states [n, d] that meet a condition."""
    return np.any([np.asarray(margin(jnp.asarray(as_float(states)))) > 0 for margin in margins], axis=0)
