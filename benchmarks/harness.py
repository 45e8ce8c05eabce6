"""Time one workload beside its peers, and check that all give the same answers."""

import ctypes
import gc
import importlib.util
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import jax
import numpy as np
import psutil
import pyarrow as pa

TIME_BUDGET_SECONDS = 3
ROUNDS = 5


@dataclass
class Peer:
    """`prepare()` converts the data, untimed, and returns the call to time.

    `extract_estimates` converts its result to arrays for comparison with jaxreg's, also untimed.
    """

    name: str
    prepare: Callable[[], Callable]
    extract_estimates: Callable = dict
    required_module: str = "numpy"
    is_baseline: bool = True  # whether the target speedup is relative to this peer
    required_program: str | None = None


@dataclass
class Case:
    run: Callable[[], dict]
    peers: list[Peer]
    data: list  # the arrays that any solution must read once
    target: float | None = None
    tolerance: float = 1e-7


def is_installed(module):
    return importlib.util.find_spec(module.partition(".")[0]) is not None


@cache
def measure_import_seconds(module):
    """Return the time of a process that only imports `module`, and starts JAX if that uses it."""
    code = f"import sys, {module}; 'jax' in sys.modules and sys.modules['jax'].devices()"
    command = partial(subprocess.run, [sys.executable, "-c", code], check=True)
    return min(time_call(command)[0] for _ in range(2))


def time_call(call):
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start, result


def measure_median_times(calls, first_call_seconds):
    """Interleave the calls, so that background load affects all of them equally."""
    times = {name: [] for name in calls}
    for round_index in range(ROUNDS):
        for name, call in calls.items():
            if round_index and first_call_seconds[name] > TIME_BUDGET_SECONDS * ROUNDS / (
                round_index + 1
            ):
                continue
            time.sleep(0.05)  # let the previous call's spin-waiting threads go idle
            durations = []
            while sum(durations) < TIME_BUDGET_SECONDS / ROUNDS / 2:
                durations.append(time_call(call)[0])
            times[name] += durations
    return {name: statistics.median(samples) for name, samples in times.items()}


def measure_peak_bytes(call):
    """Return the peak RSS increase of one call, with outputs; on a GPU, peak device memory."""
    if jax.default_backend() != "cpu":
        return jax.devices()[0].memory_stats()["peak_bytes_in_use"]
    gc.collect()
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # otherwise the call reuses resident freed pages
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def sample_memory():
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    result = jax.block_until_ready(call())
    samples.append(process.memory_info().rss)
    done.set()
    sampler.join()
    del result
    return max(samples) - samples[0]


def compute_disagreement(estimates, peer_estimates):
    """The largest difference, relative to the value or, if larger, to the typical value."""
    max_difference = 0.0
    for name, expected in peer_estimates.items():
        actual, expected = np.asarray(estimates[name]), np.asarray(expected)
        scale = np.maximum(abs(expected), np.median(abs(expected)))
        max_difference = max(
            max_difference, float(np.nan_to_num(abs(actual - expected) / scale, nan=np.inf).max())
        )
    return max_difference


def measure_case(case):
    first_call_seconds, estimates = time_call(case.run)
    peak = measure_peak_bytes(case.run)
    arrays = [jax.device_put(array) for array in case.data]
    read = jax.jit(lambda arrays: [array.sum() for array in arrays])
    calls = {"jaxreg": case.run, "read": lambda: read(arrays)}
    first_call_times = {"jaxreg": 0, "read": time_call(calls["read"])[0]}
    peers = {}
    for peer in case.peers:
        if not is_installed(peer.required_module):
            peers[peer.name] = {"skipped": f"{peer.required_module} is not installed"}
            continue
        if peer.required_program and not shutil.which(peer.required_program):
            peers[peer.name] = {"skipped": f"{peer.required_program} is not installed"}
            continue
        calls[peer.name] = peer.prepare()
        first_call_times[peer.name], result = time_call(calls[peer.name])
        peers[peer.name] = {
            "difference": compute_disagreement(estimates, peer.extract_estimates(result)),
            "is_baseline": peer.is_baseline,
            "process_seconds": measure_import_seconds(peer.required_module)
            + first_call_times[peer.name],
        }

    times = measure_median_times(calls, first_call_times)
    for name, peer in peers.items():
        if name in times:
            peer |= {"seconds": times[name], "ratio": times[name] / times["jaxreg"]}
    ratios = [peers[p.name]["ratio"] for p in case.peers if p.is_baseline and p.name in times]
    return {
        "seconds": times["jaxreg"],
        "process_seconds": measure_import_seconds("jaxreg") + first_call_seconds,
        "compile_seconds": max(first_call_seconds - times["jaxreg"], 0),
        "peak_bytes": peak,
        "data_bytes": sum(array.nbytes for array in case.data),
        "reads": times["jaxreg"] / times["read"],
        "ratio": min(ratios, default=None),
        "target": case.target,
        "agree": all(peer.get("difference", 0) <= case.tolerance for peer in peers.values()),
        "peers": peers,
    }
