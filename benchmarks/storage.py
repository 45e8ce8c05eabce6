"""The results file, from which the manual's figures are generated."""

import json
import os
import platform
from importlib import metadata
from pathlib import Path

RESULTS_PATH = Path("benchmarks/results.json")
PACKAGES = {
    "jax",
    "numpy",
    "scipy",
    "statsmodels",
    "polars",
    "polars-ds",
    "polars-ols",
    "optimistix",
    "lineax",
    "marginaleffects",
    "pyfixest",
    "duckdb",
    "within-py",
}


def describe_platform():
    installed = {d.name.lower().replace("_", "-"): d.version for d in metadata.distributions()}
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "processor": next(iter(names), platform.processor()),
        "cores": os.cpu_count(),
        "versions": {name: installed[name] for name in sorted(PACKAGES & installed.keys())},
    }


def round_numbers(tree):
    return json.loads(json.dumps(tree), parse_float=lambda text: float(f"{float(text):.4g}"))


def save_result(path, section, name, result):
    """Replace one entry of the file at `path`, unless that is None."""
    if path is None:
        return
    saved, python = json.loads(path.read_text()) if path.exists() else {}, platform.python_version()
    saved.setdefault("platforms", {})[python] = describe_platform()
    saved.setdefault(section, {})[name] = round_numbers(result) | {"python": python}
    path.write_text(json.dumps(saved, indent=1, ensure_ascii=False) + "\n")
