"""Simulate how often 5% tests reject a true null, and write the table of docs/inference.md."""

import argparse
import re
import warnings
import zlib
from pathlib import Path

import numpy as np

from benchmarks.inference.studies import STUDIES

PAGE = Path(__file__).parents[2] / "docs/inference.md"
REPS = 8000
HEADER = "| Function | Design | Conventional | Default |\n|---|---|--:|--:|\n"


def format_rate(p_values):
    """Format the share of the replications with a test that reject."""
    p_values = np.asarray(p_values)
    if (is_missing := np.isnan(p_values)).mean() > 0.99:
        return "no test"
    note = f" ({is_missing.mean():.0%} no test)" * bool(is_missing.mean() > 0.01)
    return f"{np.mean(p_values[~is_missing] <= 0.05):.1%}{note}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.inference", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="rerun only the matching rows")
    parser.add_argument("--reps", type=int, default=REPS, help="another count only prints")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    text = PAGE.read_text("utf-8")
    table = HEADER
    for section, studies in STUDIES.items():
        for design, study in studies.items():
            if re.search(args.pattern, name := f"{section} | {design}"):
                rates = (
                    format_rate(
                        study(np.random.default_rng(zlib.crc32(name.encode())), args.reps, df)
                    )
                    for df in ("conventional", "effective")
                )
                table += (row := f"| {name} | {' | '.join(rates)} |\n")
                print(row, end="", flush=True)
            else:
                table += "".join(re.findall(rf"^\| {re.escape(name)} \|.*\n", text, re.M))
    if args.reps == REPS:
        text = PAGE.read_text("utf-8")
        PAGE.write_text(re.sub(rf"{re.escape(HEADER)}(\|.*\n)*", table, text), "utf-8")


if __name__ == "__main__":
    main()
