"""Run named workloads beside their peers, each in a fresh process. Print and save the results."""

import argparse
import fnmatch
import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.scripts import SCRIPTS, measure_script
from benchmarks.storage import RESULTS_PATH, describe_platform, round_numbers, save_result
from benchmarks.workloads import WORKLOADS, run_workload


def print_report(name, result):
    ratio, target = result["ratio"], result["target"]
    speedup_text = "no peer" if ratio is None else f"{ratio:.2f}x"
    if target and ratio:
        speedup_text += f" (target {target:g}x: {'met' if ratio >= target else 'MISSED'})"
    print(
        f"{name}: {result['seconds'] * 1e3:,.1f} ms, {speedup_text}; "
        f"process {result['process_seconds']:.2f} s; peak {result['peak_bytes'] / 1e6:,.0f} MB "
        f"for {result['data_bytes'] / 1e6:,.0f} MB of data; {result['reads']:.1f} reads"
        + ("" if result["agree"] else "; ANSWERS DIFFER")
    )
    for peer, peer_result in result["peers"].items():
        if "skipped" in peer_result:
            print(f"    {peer:34} skipped: {peer_result['skipped']}", flush=True)
        else:
            timing = f"{peer_result['seconds'] * 1e3:10,.1f} ms {peer_result['ratio']:7.2f}x"
            print(
                f"    {peer:34} {timing}   differs by {peer_result['difference']:.0e}", flush=True
            )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    all_names = [*SCRIPTS, *WORKLOADS]
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"of: {', '.join(all_names)}")
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: JAX's own choice")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the data's size")
    parser.add_argument("--out", type=Path, help=f"a JSON file to update, such as {RESULTS_PATH}")
    args = parser.parse_args()
    names = [name for name in all_names if any(fnmatch.fnmatch(name, p) for p in args.patterns)]
    if not names:
        parser.error(f"no workload matches {args.patterns}")

    print(describe_platform())
    all_agree = True
    for name in names:
        if name in SCRIPTS:
            result = measure_script(name)
            print(name, json.dumps(round_numbers(result["contenders"])), flush=True)
        else:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(run_workload, name, args.device, args.scale).result()
            print_report(name, result)
            all_agree &= result["agree"]
        save_result(
            args.out,
            "scripts" if name in SCRIPTS else "workloads",
            name,
            result | {"scale": args.scale},
        )
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
