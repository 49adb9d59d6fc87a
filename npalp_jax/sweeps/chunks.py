"""Cut a program's runs into chunks that fit in memory, and keep the devices busy with them."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import jax
from jax.sharding import Mesh

from npalp_jax.errors import InputError
from npalp_jax.sweeps import processes
from npalp_jax.sweeps.program import Chunk, TracedExperiment

# The most runs on one device at once. A CPU gains nothing from more, and would save less often.
CPU_LANES, ACCELERATOR_LANES = 64, 4096
Result = TypeVar("Result")


def fitted(
    program: TracedExperiment, mesh: Mesh, runs: int, most: int | None, memory: int | None
) -> tuple[Chunk, int]:
    """Return the largest even chunk that fits, and how many of them to run at once.

    Nothing here depends on a clock or on the runs already done, so a resumed sweep is cut alike.
    """
    is_cpu = mesh.devices.flat[0].platform == "cpu"
    # XLA runs a loop of small steps on one core, so each core gets a chunk of its own.
    threads = processes.least(max(1, _cores() // len(mesh.local_devices)) if is_cpu else 1)
    memory = processes.least((memory or _memory(mesh)) >> 10 or 1) << 10
    lanes = max(1, most // mesh.size) if most else CPU_LANES if is_cpu else ACCELERATOR_LANES
    while True:
        at_once = mesh.size * (1 if most else threads)
        rounds = -(-runs // (lanes * at_once))
        lanes = -(-runs // (rounds * at_once))
        chunk = program.compiled(mesh, lanes)
        needed = -processes.least(-chunk.bytes_per_device >> 10) << 10
        if needed * threads <= memory or (lanes == 1 and needed <= memory):
            return chunk, min(threads, memory // max(needed, 1))
        if lanes == 1:
            raise InputError(
                f"one run needs {needed:,} bytes, and a device may use {memory:,}: "
                "make the experiment smaller, or raise memory="
            )
        lanes = max(1, lanes * memory // (needed * threads))


def in_order(calls: Iterable[Callable[[], Result]], threads: int) -> Iterator[Result]:
    """Yield the calls' results. The next ones run while the caller saves this one."""
    pool = ThreadPoolExecutor(threads, "npalp-sweep")
    waiting: collections.deque[Future[Result]] = collections.deque()
    try:
        for call in calls:
            waiting.append(pool.submit(call))
            if len(waiting) >= 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory(mesh: Mesh) -> int:
    """Return half of one device's memory, in bytes. CPU devices share the machine's, or its container's."""
    devices: list[jax.Device] = mesh.local_devices
    if limit := (devices[0].memory_stats() or {}).get("bytes_limit"):
        return limit // 2
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 8 << 30
    container = Path("/sys/fs/cgroup/memory.max")
    if container.is_file() and (text := container.read_text().strip()).isdigit():
        total = min(total, int(text))
    return total // (2 * len(devices))
