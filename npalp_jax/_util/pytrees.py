"""Dataclasses that JAX can see into."""

import dataclasses
from typing import Any, TypeVar, dataclass_transform

import jax

from npalp_jax._util.arrays import is_traced

Class = TypeVar("Class", bound=type)
Tree = TypeVar("Tree")


@dataclass_transform(frozen_default=True, kw_only_default=True)
def pytree(cls: Class) -> Class:
    """Make a class a frozen, keyword-only dataclass that JAX can see into."""
    dataclasses.dataclass(frozen=True, kw_only=True)(cls)
    if any(field.metadata.get("host_only") for field in dataclasses.fields(cls)):
        _register_with_host_fields(cls)
    else:
        jax.tree_util.register_dataclass(cls)
    return cls


def static(default: Any = dataclasses.MISSING) -> Any:
    """Mark a field that fixes a shape or the structure of the compiled program."""
    return dataclasses.field(default=default, metadata={"static": True})


def host_only() -> Any:
    """Mark a record for people, which `jit` does not compile again for. It is None inside and after a trace.

    `jax.tree.map` and `jax.device_put` keep it.
    """
    return dataclasses.field(default=None, metadata={"host_only": True})


@dataclasses.dataclass(frozen=True)
class _Metadata:
    static: dict[str, Any] = dataclasses.field(hash=False)
    host_only: dict[str, Any] = dataclasses.field(compare=False, repr=False)


def _register_with_host_fields(cls: type) -> None:
    fields = dataclasses.fields(cls)
    static_names, host_names = (
        [field.name for field in fields if field.metadata.get(kind)] for kind in ("static", "host_only")
    )
    names = [field.name for field in fields if field.name not in static_names + host_names]

    def flatten(instance: Any) -> tuple[list[Any], _Metadata]:
        own = vars(instance)
        metadata = ({name: own[name] for name in group} for group in (static_names, host_names))
        return [own[name] for name in names], _Metadata(*metadata)

    def flatten_with_keys(instance: Any) -> tuple[list[tuple[Any, Any]], _Metadata]:
        children, metadata = flatten(instance)
        return list(zip(map(jax.tree_util.GetAttrKey, names), children, strict=True)), metadata

    def unflatten(metadata: _Metadata, children: Any) -> Any:
        # Compiled code serves every instance, so it must neither see nor return the first one's records.
        records = {} if is_traced(children) else metadata.host_only
        return cls(**dict(zip(names, children, strict=True)), **metadata.static, **records)

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
