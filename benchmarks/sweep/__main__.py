"""Time every public function at several sizes, through each kind of input, beside its peers."""

import argparse
import fnmatch
import statistics
import warnings
from pathlib import Path

import jax

from benchmarks.harness import time_call
from benchmarks.storage import save_result
from benchmarks.sweep.data import Data
from benchmarks.sweep.tasks import TASKS

PEER_TIMEOUT_SECONDS = 5  # skip a peer whose extrapolated time exceeds this


def time_task(call):
    """The first call's time, and the median of later ones."""
    times = [time_call(call)[0]]
    while len(times) < 2 or (sum(times[1:]) < 0.3 and len(times) < 50):
        times.append(time_call(call)[0])
    return times[0], statistics.median(times[1:])


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help=f"of: {'; '.join(TASKS)}".replace("%", "%%")
    )
    parser.add_argument("--rows", nargs="+", type=float, default=[1e3, 1e5, 1e6])
    parser.add_argument("--out", type=Path, help="a JSON file to update")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    names = [name for name in TASKS if any(fnmatch.fnmatch(name, p) for p in args.patterns)]
    seconds_per_row = {}  # (task, peer) -> value at the previous size
    for n in map(int, args.rows):
        print(f"{n:,} rows: ms at first, ms for each kind of input, and the fastest peer")
        data = Data(n)
        for name in names:
            prepare_jaxreg, peers, kinds = TASKS[name]
            warnings.simplefilter("ignore")
            times = {kind: time_task(prepare_jaxreg(data, kind)) for kind in kinds}
            line = f"  {name:22}{times[kinds[0]][0] * 1e3:8,.0f} |"
            line += "".join(
                f" {kind} {median_seconds * 1e3:,.1f}"
                for kind, (_, median_seconds) in times.items()
            )
            selected_peers = [
                p
                for p in peers
                if n <= 1e5 or seconds_per_row.get((name, p), 0) * n < PEER_TIMEOUT_SECONDS
            ]
            peer_times = {peer: time_task(peers[peer](data))[1] for peer in selected_peers}
            seconds_per_row |= {(name, peer): time / n for peer, time in peer_times.items()}
            result = {"task": name, "rows": n, "seconds": times[kinds[0]][1]}
            if peer_times:
                best = min(peer_times, key=peer_times.get)
                ratio = peer_times[best] / times[kinds[0]][1]
                line += f" | {best} {peer_times[best] * 1e3:,.1f}: {ratio:.2f}x"
                result |= {"peer": best, "ratio": ratio}
            save_result(args.out, "sweep", f"{name}, {n}", result)
            print(line, flush=True)


if __name__ == "__main__":
    main()
