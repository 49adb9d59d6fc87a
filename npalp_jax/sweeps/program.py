"""One experiment at one choice of its fixed settings: traced once, then vmapped and sharded."""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from npalp_jax._util.arrays import working_dtype
from npalp_jax.errors import InputError
from npalp_jax.sweeps.fingerprint import Fingerprint

Outputs = dict[str, np.ndarray]  # each leads with an axis of runs
BY_RUN = PartitionSpec("runs")
KEPT_COMPILATIONS = 32
_compilations: collections.OrderedDict[Any, Any] = collections.OrderedDict()


class TracedExperiment:
    """A function from a seed and the traced settings to named outputs."""

    def __init__(self, experiment: Callable[..., Any], fixed: Mapping[str, Any], traced: Sequence[str]):
        _require_signature(experiment, [*fixed, *traced])
        names: list[str] = []

        def run(seed: jax.Array, *settings: jax.Array) -> list[jax.Array]:
            result = experiment(jax.random.key(seed), **fixed, **dict(zip(traced, settings, strict=True)))
            outputs = _named(result, taken=["seed", *fixed, *traced])
            names.extend(outputs)
            return list(outputs.values())

        self._dtypes = [np.dtype(np.uint32), *[working_dtype()] * len(traced)]
        try:
            self._jaxpr = jax.make_jaxpr(run)(*(jax.ShapeDtypeStruct((), dtype) for dtype in self._dtypes))
        except jax.errors.JAXTypeError as error:
            advice = f"; if that is one of {list(traced)}, name it in static=" if traced else ""
            raise InputError(
                f"the experiment must work under jit, but it needs the value of a traced array{advice}"
            ) from error
        self.outputs = dict(zip(names, self._jaxpr.out_avals, strict=True))
        self.fingerprint = Fingerprint((self._jaxpr, names))

    def empty(self, runs: int) -> Outputs:
        """Return room for the outputs of this many runs."""
        return {name: np.zeros((runs, *like.shape), like.dtype) for name, like in self.outputs.items()}

    def compiled(self, mesh: Mesh, lanes: int) -> "Chunk":
        """Compile for `lanes` runs on each device, unless an equal program has been."""
        sharding = NamedSharding(mesh, BY_RUN)
        size, key = lanes * mesh.size, (self.fingerprint.digest, mesh, lanes)
        executable = _compilations.pop(key, None)
        if executable is None or self.fingerprint.calls_host:
            run = jax.vmap(jaxpr_as_fun(self._jaxpr))
            # Runs never communicate, and the check would reject ordinary loops in the experiment.
            run = jax.shard_map(run, mesh=mesh, in_specs=BY_RUN, out_specs=BY_RUN, check_vma=False)
            inputs = [jax.ShapeDtypeStruct((size,), dtype, sharding=sharding) for dtype in self._dtypes]
            # No 512-bit vectors, which `fit` asks for: with them JAX 0.10 computes arctan wrongly.
            executable = jax.jit(run).lower(*inputs).compile()
        if not self.fingerprint.calls_host:
            _compilations[key] = executable
            if len(_compilations) > KEPT_COMPILATIONS:
                _compilations.popitem(last=False)
        return Chunk(executable, sharding, size, self._dtypes)


@dataclasses.dataclass(frozen=True)
class Chunk:
    """A program compiled for `size` runs at once."""

    executable: Any
    sharding: NamedSharding
    size: int
    dtypes: list[np.dtype]

    @property
    def bytes_per_device(self) -> int:
        use = self.executable.memory_analysis()
        return use.temp_size_in_bytes + use.output_size_in_bytes + use.argument_size_in_bytes if use else 0

    def prepared(self, columns: Sequence[np.ndarray]) -> Callable[[], list[jax.Array]]:
        """Put seeds and settings on the devices, repeating the last to fill the chunk. Return the call."""
        padded = [
            np.pad(column, (0, self.size - len(column)), "edge").astype(dtype)
            for column, dtype in zip(columns, self.dtypes, strict=True)
        ]
        inputs = [jax.make_array_from_callback(x.shape, self.sharding, x.__getitem__) for x in padded]
        return lambda: jax.block_until_ready(self.executable(*inputs))


def _require_signature(experiment: Any, settings: list[str]) -> None:
    if not callable(experiment):
        raise InputError(f"experiment must be a function of a key, not {type(experiment).__name__}")
    try:
        inspect.signature(experiment).bind("key", **dict.fromkeys(settings))
    except TypeError as error:
        raise InputError(f"cannot call the experiment with a key and {settings}: {error}") from error
    except ValueError:  # a built-in function may have no signature to check
        pass


def _named(result: Any, taken: list[str]) -> dict[str, jax.Array]:
    """Flatten a result into columns, named by their paths. A lone array is called "result"."""
    outputs = {}
    for path, leaf in jax.tree.leaves_with_path(_in_order(result)):
        name = jax.tree_util.keystr(path, simple=True, separator=".") or "result"
        if name in outputs or name in taken:
            raise InputError(f"the experiment's output {name!r} has the name of another column")
        dtype = np.dtype(type(leaf)) if isinstance(leaf, int | float) else getattr(leaf, "dtype", object)
        is_kind = functools.partial(jnp.issubdtype, dtype)
        if not any(map(is_kind, (jnp.bool_, jnp.integer, jnp.floating))):
            raise InputError(f"the experiment's output {name!r} must hold real numbers, not {leaf!r}")
        array = jnp.asarray(leaf)
        array = array.astype(jnp.float32) if is_kind(jnp.floating) and array.itemsize < 4 else array
        outputs[name] = array.reshape(()) if array.size == 1 else array
    if not outputs:
        raise InputError("the experiment returns nothing: return a number, or a dict of them")
    return outputs


def _in_order(result: Any) -> Any:
    """JAX sorts a plain dict by its keys, but the columns should keep the experiment's order."""
    if not isinstance(result, dict):
        return result
    return collections.OrderedDict((name, _in_order(value)) for name, value in result.items())
