"""Run a call beside the caller's own work."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import jax

Result = TypeVar("Result")


def in_background(function: Callable[..., Result], *arguments: Any) -> concurrent.futures.Future[Result]:
    """Start the call in a thread, with the caller's precision and device, which JAX keeps for each thread."""
    has_x64, device = jax.enable_x64.value, jax.default_device.value

    def call() -> Result:
        with jax.enable_x64(has_x64), jax.default_device(device):
            return function(*arguments)

    pool = concurrent.futures.ThreadPoolExecutor(1)
    future = pool.submit(call)
    pool.shutdown(wait=False)
    return future
