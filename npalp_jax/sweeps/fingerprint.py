"""A digest of what an experiment computes: its traced operations, and the data that they close over.

It leaves out names, comments and line numbers, and whatever depends on the machine.
"""

import functools
import hashlib
import re
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping, Set
from typing import Any

import jax
import numpy as np
from jax.extend import core

from npalp_jax.sweeps.plan import without_addresses

# The kernel tiles its work by the machine's number of cores, which changes no answer.
_KERNEL = re.compile(r"npalp_jax[/\\]envelope")
# Rules for transformations, which have been applied by now, and names.
_UNUSED = {"name", "rule", "jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "inline"}
# JAX prints the classes of a pytree into some operations. Stored sweeps know these by another name.
_STORED_NAMES = {"CustomNode(MarginLearner[": "CustomNode(Thorough["}
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


class Fingerprint:
    """`digest` names a traced program. `calls_host` tells whether it holds a Python callback."""

    def __init__(self, program: Any) -> None:
        self.calls_host = False
        self._seen: dict[int, tuple[Any, str]] = {}
        self.digest = self._of((program, jax.threefry_partitionable.value))

    def _of(self, thing: Any) -> str:
        if thing is None or isinstance(thing, bool | int | float | complex | str | np.dtype):
            return repr(thing)
        if id(thing) not in self._seen:
            self._seen[id(thing)] = thing, "a cycle"  # holding it keeps its id from being reused
            digest = hashlib.sha256()
            for part in self._parts(thing):
                digest.update(hashlib.sha256(part.encode() if isinstance(part, str) else part).digest())
            self._seen[id(thing)] = thing, digest.hexdigest()
        return self._seen[id(thing)][1]

    def _parts(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, core.ClosedJaxpr | core.Jaxpr):
            yield from map(self._of, getattr(thing, "consts", ()))
            yield from self._operations(getattr(thing, "jaxpr", thing))
        elif isinstance(thing, jax.Array) and jax.dtypes.issubdtype(thing.dtype, jax.dtypes.prng_key):
            yield from (str(thing.dtype), self._of(jax.random.key_data(thing)))
        elif hasattr(thing, "__array__") and not isinstance(thing, type):
            array = np.asarray(thing)
            yield f"{array.dtype}{array.shape}"
            yield self._of(array.tolist()) if array.dtype.hasobject else array.ravel().view(np.uint8)
        elif isinstance(thing, Mapping):
            yield from sorted(self._of(key) + self._of(value) for key, value in thing.items())
        elif isinstance(thing, Set):
            yield from sorted(map(self._of, thing))
        elif isinstance(thing, tuple | list):
            yield from map(self._of, thing)
        else:
            yield from map(self._of, _makings(thing))

    def _operations(self, jaxpr: Any) -> Iterator[str]:
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> str:
            if isinstance(atom, core.Literal):
                return f"{self._of(atom.val)}:{atom.aval.str_short()}"
            return f"{numbers.setdefault(atom, len(numbers))}:{atom.aval.str_short()}"

        yield " ".join(map(name, (*jaxpr.constvars, *jaxpr.invars)))
        if _KERNEL.search(jaxpr.debug_info.func_src_info or ""):
            return
        for equation in jaxpr.eqns:
            operation = equation.primitive.name
            self.calls_host |= "callback" in operation or operation == "debug_print"
            if not operation.startswith("debug_"):
                yield " ".join([operation, *map(name, (*equation.invars, *equation.outvars))])
                yield from (
                    key + self._of(value) for key, value in equation.params.items() if key not in _UNUSED
                )
        yield " ".join(map(name, jaxpr.outvars))


def _makings(thing: Any) -> list[Any]:
    """Return what decides how a Python object behaves. A callback's code and data are found this way."""
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, types.MethodType):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, types.CodeType):
        return [thing.co_code.hex(), thing.co_consts, thing.co_names]
    if isinstance(thing, types.ModuleType):
        return [thing.__name__]
    if isinstance(thing, types.FunctionType):
        closure = [cell.cell_contents for cell in thing.__closure__ or () if cell != types.CellType()]
        if _is_installed(thing.__globals__.get("__name__")):
            return [thing.__module__, thing.__qualname__, closure]
        names = _names(thing.__code__)
        used = [{name: thing.__globals__.get(name) for name in names}]
        for module in (*closure, *(used[0][name] for name in sorted(names))):
            if isinstance(module, types.ModuleType) and not _is_installed(module.__name__):
                used.append({name: vars(module).get(name) for name in names})
        return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, closure, used]
    if isinstance(thing, type):
        own = [vars(base) for base in thing.__mro__ if not _is_installed(base.__module__)]
        members = [(name, value) for names in own for name, value in names.items()]
        return [thing.__qualname__, [value for name, value in members if callable(value) or name[0] != "_"]]
    if hasattr(thing, "callback_func"):  # JAX's wrapper of a callback
        return [thing.callback_func]
    if hasattr(thing, "__wrapped__"):
        return [thing.__wrapped__]
    if hasattr(thing, "__dict__") and not type(thing).__module__.startswith("jax"):
        return [type(thing), vars(thing)]
    text = without_addresses(repr(thing))
    for name, stored in _STORED_NAMES.items():
        text = text.replace(name, stored)
    return [text]


def _names(code: types.CodeType) -> set[str]:
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return set(code.co_names).union(*inner)


def _is_installed(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    if package == "npalp_jax" or package in sys.stdlib_module_names:
        return True
    return (getattr(sys.modules.get(package), "__file__", None) or "").startswith(_LIBRARIES)
