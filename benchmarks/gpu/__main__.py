"""Check jaxreg's device against the CPU, then time it beside plain JAX, PyTorch and CuPy."""

import argparse
import fnmatch
import itertools
import os
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.gpu.frames import FRAME_JOBS
from benchmarks.gpu.jobs import CPU_CHECK_COUNT, JOBS
from benchmarks.gpu.peers import load_libraries
from benchmarks.harness import compute_disagreement, is_installed

TOLERANCES = {"float64": 1e-6, "float32": 2e-2}  # limited by the peers' nonlinear fits
TIME_BUDGET_SECONDS = 0.3
HEADER = (
    "| Job | Warm, ms | First call, s | Peers, ms | Ratio | Reads | Largest difference |\n"
    "|---|--:|--:|---|--:|--:|--:|\n"
)


class Row(NamedTuple):
    milliseconds: float
    first_call_ms: float
    peer_times: dict
    difference: float  # from the CPU's result and the peers'
    reads: float | None = None  # the time over that of summing the data once

    @property
    def ratio(self):
        return min(self.peer_times.values()) / self.milliseconds


def measure_milliseconds(call, synchronize=jax.block_until_ready):
    """The first call's time, the median of later ones, and the result."""
    times = []
    while len(times) < 3 or sum(times[1:]) < TIME_BUDGET_SECONDS:
        start = time.perf_counter()
        synchronize(result := call())
        times.append(time.perf_counter() - start)
    return 1e3 * times[0], 1e3 * statistics.median(times[1:]), result


def measure_array_job(make_job, size, dtype, libraries):
    job = make_job(size, np.dtype(dtype))
    first_call_ms, jaxreg_ms, result = measure_milliseconds(partial(job.run_jaxreg, *job.data))
    actual = np.asarray(jax.tree.leaves(result)[0])
    del result
    subset = job.select_cpu_subset(*map(np.asarray, job.data))
    with jax.default_device("cpu"):
        subset = [a.astype(np.float64) if a.dtype.kind == "f" else a for a in subset]
        expected = jax.tree.leaves(job.run_jaxreg(*subset))[0]
    differences = [compute_disagreement({0: actual[:CPU_CHECK_COUNT]}, {0: expected})]

    peer_times = {}
    for name, library in libraries.items():
        if library.grad or not job.needs_grad:
            call = library.compile(partial(job.run_peer, library))
            with jax.default_matmul_precision("highest"):
                _, peer_times[name], result = measure_milliseconds(
                    partial(call, *map(library.from_jax, job.data)), library.synchronize
                )
            expected = library.to_numpy(result[0] if job.needs_grad else result)
            differences.append(compute_disagreement({0: actual}, {0: expected}))
            del result
            library.release_memory()
    if job.run_optimistix and is_installed("optimistix"):
        with jax.enable_x64(dtype == "float64"):  # optimistix needs one dtype
            peer_times["optimistix"] = measure_milliseconds(partial(job.run_optimistix, *job.data))[
                1
            ]
    read = jax.jit(lambda data: [array.sum() for array in data])
    read_ms = measure_milliseconds(partial(read, job.data))[1]
    return Row(jaxreg_ms, first_call_ms, peer_times, max(differences), jaxreg_ms / read_ms)


def measure_frame_job(make_call, scale):
    call = make_call(scale)
    first_call_ms, jaxreg_ms, actual = measure_milliseconds(call)
    with jax.default_device("cpu"):
        _, cpu_ms, expected = measure_milliseconds(call)
    return Row(jaxreg_ms, first_call_ms, {"CPU": cpu_ms}, compute_disagreement(actual, expected))


def format_row(name, row):
    peers = ", ".join(f"{peer} {ms:,.1f}" for peer, ms in row.peer_times.items())
    reads = "" if row.reads is None else f"{row.reads:.1f}"
    cells = (
        name,
        f"{row.milliseconds:,.1f}",
        f"{row.first_call_ms / 1e3:.1f}",
        peers,
        f"{row.ratio:.2f}",
        reads,
        f"{row.difference:.0e}",
    )
    return f"| {' | '.join(cells)} |\n"


def plot_ratios(rows, title):
    figure = Figure((8, 1 + len(rows) / 3), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(rows), [row.ratio for row in rows.values()]), fmt=" %.1f")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(title=title, xlabel="Speed, where the fastest peer's is 1")
    axes.invert_yaxis()
    return figure


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'dense-*' or '*32'")
    parser.add_argument("--small", action="store_true", help="a quick run that needs no GPU")
    parser.add_argument("--seconds", type=float, default=240, help="no job starts after this time")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results")
    args, start = parser.parse_args(), time.perf_counter()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers need memory too
    jax.config.update("jax_enable_x64", True)
    gpu = jax.default_backend() == "gpu"
    if not gpu and not args.small:
        parser.error('JAX finds no GPU; install ".[cuda]", or pass --small')

    libraries, jobs = load_libraries(gpu), {}
    for (name, (make_job, size)), dtype in itertools.product(JOBS.items(), TOLERANCES):
        size = 2 * CPU_CHECK_COUNT if args.small else size
        jobs[f"{name}-{dtype}"] = partial(measure_array_job, make_job, size, dtype, libraries)
    for name, make_call in FRAME_JOBS.items():
        jobs[name] = partial(measure_frame_job, make_call, 0.002 if args.small else 1)
    names = [name for name in jobs if any(fnmatch.fnmatch(name, p) for p in args.patterns)]
    if not names:
        parser.error(f"no job matches {args.patterns}; the jobs are {', '.join(jobs)}")

    title, rows = f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", {}
    args.out.mkdir(parents=True, exist_ok=True)
    with (args.out / "gpu.md").open("w") as file:

        def write(text):
            for stream in (file, sys.stdout):
                print(text, end="", file=stream, flush=True)

        write(f"{title}\n\n{HEADER}")
        for name in names:
            if time.perf_counter() - start > args.seconds:
                write(f"\nOut of time; run the rest by name: {' '.join(names[len(rows) :])}\n")
                break
            rows[name] = jobs[name]()
            write(format_row(name, rows[name]))
    plot_ratios(rows, title).savefig(args.out / "gpu.png")
    differing = [
        n
        for n, row in rows.items()
        if row.difference > TOLERANCES["float32" if n.endswith("32") else "float64"]
    ]
    return f"ANSWERS DIFFER: {', '.join(differing)}" if differing else 0


if __name__ == "__main__":
    sys.exit(main())
