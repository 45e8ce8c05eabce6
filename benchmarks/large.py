"""Regressions on Parquet files, beside reading them and beside an aggregation in DuckDB or Polars.

Each contender runs once, in a fresh process, with the files in the page cache. Its time includes
compilation, and its memory is the peak of the whole process.
"""

import argparse
import itertools
import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks.storage import save_result

GROUPS, FILE_ROWS = 100_000, 5_000_000
NAMES = ["x0", "x1", "x2", "x3", "y"]
PAIRS = list(itertools.combinations_with_replacement(["1", *NAMES], 2))
PRODUCTS = ", ".join(f"sum({a} * {b}) AS s{i}" for i, (a, b) in enumerate(PAIRS[1:]))


def write_dataset(directory, rows, shuffled):
    rng = np.random.default_rng(0)
    for start in range(0, rows, FILE_ROWS):
        row_indices = np.arange(start, min(start + FILE_ROWS, rows))
        columns = {name: rng.normal(size=len(row_indices)) for name in NAMES}
        columns["y"] += sum(columns[name] for name in NAMES[:-1]) / 2
        ids = (
            rng.integers(GROUPS, size=len(row_indices))
            if shuffled
            else row_indices * GROUPS // rows
        )
        table = pa.table(columns | {"g": ids})
        pq.write_table(table, Path(directory, f"{start:012}.parquet"), use_dictionary=False)


def read_dataset(directory):
    for path in sorted(Path(directory).iterdir()):
        for _ in pq.ParquetFile(path, pre_buffer=False).iter_batches(1 << 18):
            pass


def fit_jaxreg(directory, **options):
    return sys.modules["jaxreg"].ols("y ~ x0 + x1 + x2 + x3", ds.dataset(directory), **options).coef


def solve_normal_equations(sums):
    gram = np.empty((len(sums), len(NAMES) + 1, len(NAMES) + 1))
    i, j = np.triu_indices(len(NAMES) + 1)
    gram[:, i, j] = gram[:, j, i] = sums
    return np.linalg.solve(gram[:, :-1, :-1], gram[:, :-1, -1:])[..., 0]


def fit_duckdb(directory):
    query = f"SELECT count(*), {PRODUCTS} FROM '{directory}/*.parquet' GROUP BY g ORDER BY g"
    return solve_normal_equations(sys.modules["duckdb"].sql(query).df().to_numpy(float))


def fit_polars(directory):
    pl = sys.modules["polars"]
    query = f"SELECT g, count(*), {PRODUCTS} FROM self GROUP BY g ORDER BY g"
    sums = pl.scan_parquet(f"{directory}/*.parquet").sql(query).collect(engine="streaming")
    return solve_normal_equations(sums.to_numpy()[:, 1:])


# name -> (function, module imported before timing, whether it returns one fit per group)
CONTENDERS = {
    "reading alone": (read_dataset, "pyarrow", False),
    "jaxreg, by group, iid": (partial(fit_jaxreg, by="g", vcov="iid"), "jaxreg", True),
    "jaxreg, by group, HC3": (partial(fit_jaxreg, by="g"), "jaxreg", True),
    "jaxreg, pooled, HC3": (fit_jaxreg, "jaxreg", False),
    "DuckDB, coefficients": (fit_duckdb, "duckdb", True),
    "Polars, coefficients": (fit_polars, "polars", True),
}


def measure_run(name, directory):
    function, library, _ = CONTENDERS[name]
    __import__(library)
    start = time.perf_counter()
    coef = function(directory)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak * (1 if sys.platform == "darwin" else 1024), coef


def run_in_subprocess(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.large", description=__doc__)
    parser.add_argument("rows", nargs="*", type=float, default=[25e6, 100e6])
    parser.add_argument("--out", type=Path, help="a JSON file to update")
    args = parser.parse_args()
    for rows, shuffled in itertools.product(map(int, args.rows), (False, True)):
        print(f"{rows:,} rows in {GROUPS:,} {'shuffled' if shuffled else 'sorted'} groups")
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(write_dataset, directory, rows, shuffled)
            fits = []
            for name, (_, _, is_grouped) in CONTENDERS.items():
                seconds, peak, coef = run_in_subprocess(measure_run, name, directory)
                print(f"    {name:24}{seconds:7.1f} s{peak / 1e9:7.2f} GB", flush=True)
                case = f"{rows // 10**6}M {'shuffled' if shuffled else 'sorted'}"
                result = {"contender": name, "case": case, "seconds": seconds, "peak_bytes": peak}
                save_result(args.out, "parquet", f"{name}, {case}", result)
                fits += [coef] * is_grouped
            for coef in fits[1:]:
                np.testing.assert_allclose(coef, fits[0], 1e-7, 1e-9)


if __name__ == "__main__":
    main()
