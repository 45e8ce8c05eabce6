"""Regressions with absorbed fixed effects, on well and poorly connected panels."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import jaxreg
from benchmarks.harness import Case, Peer

YEAR_COUNT, WORKERS_PER_FIRM = 10, 23


def prepare_fixest(frame, formula, cluster, function="feols"):
    """Start R with the data loaded, so that a call times the fit alone."""
    with tempfile.NamedTemporaryFile() as file:
        frame.to_numpy(np.float64).T.tofile(file.name)
        script = Path(__file__).with_name("fixest_peer.R")
        command = ["Rscript", script, file.name, ",".join(frame), formula, cluster or "", function]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        process.stdout.readline()

    def run():
        print(file=process.stdin, flush=True)
        return {"coef": np.array(process.stdout.readline().split(), float)}

    return run


def prepare_within(columns, keys):
    """Demean with `within`, then solve the normal equations. It gives no standard errors."""
    import within

    design = np.asfortranarray(np.column_stack(keys), np.uint32)
    values = np.asfortranarray(np.column_stack(columns))

    def run():
        demeaned = within.solve_batch(design, values).demeaned
        gram = demeaned.T @ demeaned
        return {"coef": np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])}

    return run


def make_panel_case(rng, keys, regressor_count, cluster=None, target=None, *, has_fixest=True):
    effects = sum(rng.normal(size=codes.max() + 1)[codes] for codes in keys.values())
    columns = {f"x{j}": rng.normal(size=len(effects)) + effects / 2 for j in range(regressor_count)}
    formula = f"y ~ {' + '.join(columns)} | {' + '.join(keys)}"
    columns["y"] = sum(columns.values()) / 2 + effects + rng.normal(size=len(effects))
    frame = pd.DataFrame(columns | keys)

    def run():
        fit = jaxreg.ols(formula, frame, cluster=cluster)
        return {"coef": fit.coef, "se": fit.se}

    within = partial(prepare_within, list(columns.values()), list(keys.values()))
    fixest = partial(prepare_fixest, frame, formula, cluster)
    peers = [Peer("within", within, required_module="within")]
    peers += [Peer("fixest", fixest, required_program="Rscript")] * has_fixest
    return Case(run, peers, [*columns.values(), *keys.values()], target, 1e-4)


def make_two_way_case(scale):
    """Unsorted rows, assigned at random to 100,000 workers and 1,000 firms."""
    rng, n = np.random.default_rng(0), int(2e6 * scale)
    keys = {"worker": rng.integers(n // 20, size=n), "firm": rng.integers(n // 2000 + 2, size=n)}
    return make_panel_case(rng, keys, 4, "worker", 3)


def assign_firms(rng, design, worker_count, firm_count):
    shape = worker_count, YEAR_COUNT
    if design == "random":
        return rng.integers(firm_count, size=shape)
    if design == "sequence":
        return np.arange(worker_count * YEAR_COUNT) % firm_count
    reach = 3 if design == "local" else firm_count  # 5% of the years draw a move
    moves = rng.integers(-reach, reach + 1, shape) * (rng.random(shape) < 0.05)
    return (rng.integers(firm_count, size=(worker_count, 1)) + moves.cumsum(1)) % firm_count


def make_three_way_case(design, row_count, scale):
    rng, worker_count = np.random.default_rng(0), int(row_count * scale) // YEAR_COUNT
    worker, year = np.divmod(np.arange(worker_count * YEAR_COUNT), YEAR_COUNT)
    firm = assign_firms(rng, design, worker_count, worker_count // WORKERS_PER_FIRM + 2).ravel()
    # On the large, poorly connected designs, fixest takes minutes.
    has_fixest = row_count <= 1e6 or design == "random"
    target = {"random": 1.5, "sequence": 2, "local": 2}.get(design)
    keys = {"worker": worker, "firm": firm, "year": year}
    return make_panel_case(rng, keys, 2, target=target, has_fixest=has_fixest)


def make_chain_case(scale):
    """Each worker links one firm to the next, with three rows per link."""
    links = np.arange(int(50_000 * scale)).repeat(3)
    keys = {"worker": links // 2, "firm": (links + 1) // 2}
    return make_panel_case(np.random.default_rng(0), keys, 2, has_fixest=False)


WORKLOADS = {
    "panel": make_two_way_case,
    **{
        f"panel-{design}-{label}": partial(make_three_way_case, design, row_count)
        for label, row_count in (("1m", 1e6), ("10m", 1e7))
        for design in ("random", "sequence", "local", "movers")
    },
    "panel-chain": make_chain_case,
}
