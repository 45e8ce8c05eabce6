"""Generate the manual's benchmark page and the README's table from the results file."""

import json
import re
from pathlib import Path
from string import Template

from benchmarks.descriptions import HEADLINES, SECTIONS
from benchmarks.storage import RESULTS_PATH

ROOT = Path(__file__).parent.parent


def format_number(value):
    return f"{value:,.0f}" if value >= 9.95 else f"{value:.2g}" if value < 0.995 else f"{value:.1f}"


def format_table(header, rows):
    """Format a Markdown table. A column is aligned right if its header starts with `>`."""
    rule = "|" + "".join("--:|" if name[0] == ">" else "---|" for name in header)
    lines = [f"| {' | '.join(row)} |" for row in ([name.lstrip(">") for name in header], *rows)]
    return "\n".join([lines[0], rule, *lines[1:]])


def find_fastest_peer(result, key):
    """Return the name of the baseline peer with the least time under `key`, and that time."""
    times = {name: peer[key] for name, peer in result["peers"].items() if peer.get("is_baseline")}
    return min(times.items(), key=lambda item: item[1])


def format_workload(result):
    """Return the cells: warm time, fastest peer, ratio, whole-process time, and its ratio."""
    peer, _ = find_fastest_peer(result, "seconds")
    process_ratio = find_fastest_peer(result, "process_seconds")[1] / result["process_seconds"]
    numbers = result["seconds"] * 1e3, result["ratio"], result["process_seconds"], process_ratio
    cells = list(map(format_number, numbers))
    return [cells[0], peer.partition(",")[0], *cells[1:]]


WORKLOAD_COLUMNS = [">Warm, ms", "Fastest peer", ">Ratio", ">Process, s", ">Ratio"]


def format_workloads(saved, descriptions):
    rows = []
    for name, description in descriptions.items():
        result = saved["workloads"][name]
        mark = " †" * (result["python"] != get_main_python(saved))
        memory = f"{result['peak_bytes'] / 1e6:,.0f} / {result['data_bytes'] / 1e6:,.0f}"
        rows.append([f"`{name}`{mark}", description, *format_workload(result), memory])
    return format_table(["Workload", "Data", *WORKLOAD_COLUMNS, ">Peak / data, MB"], rows)


def format_scripts(saved):
    rows = []
    for result in saved["scripts"].values():
        (_, own), (name, peer) = result["contenders"].items()
        cells = [
            f"{times[key]:.2f}"
            for times in (own, peer)
            for key in ("job_seconds", "process_seconds")
        ]
        ratio = format_number(peer["process_seconds"] / own["process_seconds"])
        rows.append([result["description"], *cells[:2], name, *cells[2:], ratio])
    times = [">Job, s", ">Process, s"]
    return format_table(["Script", *times, "Peer", *times, ">Ratio"], rows)


def format_pivot(results, row_key, column_key, format_header, format_cell):
    cells = {(r[row_key], r[column_key]): format_cell(r) for r in results.values()}
    labels, columns = (list(dict.fromkeys(keys)) for keys in zip(*cells, strict=True))
    rows = [[label, *(cells.get((label, column), "") for column in columns)] for label in labels]
    return format_table([row_key.capitalize(), *(f">{format_header(c)}" for c in columns)], rows)


def format_sweep_cell(result):
    ratio = f" ({format_number(result['ratio'])})" if "ratio" in result else ""
    return format_number(result["seconds"] * 1e3) + ratio


def format_parquet_cell(result):
    return f"{result['seconds']:.1f} s, {result['peak_bytes'] / 1e9:.1f} GB"


def get_main_python(saved):
    return saved["scripts"]["script-import"]["python"]


def render_page(saved):
    platform = saved["platforms"][python := get_main_python(saved)]
    versions = {
        k: v for p in (*saved["platforms"].values(), platform) for k, v in p["versions"].items()
    }
    sections = (
        f"## {title}\n\n{format_workloads(saved, names)}\n\n{note}"
        for title, names, note in SECTIONS
    )
    return Template((ROOT / "benchmarks/page.md").read_text("utf-8")).substitute(
        platform=f"{platform['cores']} cores of an {platform['processor']}, with Python {python}",
        versions=", ".join(f"{name} {version}" for name, version in sorted(versions.items())),
        scripts=format_scripts(saved),
        workloads="\n\n".join(sections),
        sweep=format_pivot(saved["sweep"], "task", "rows", "{:,} rows".format, format_sweep_cell),
        parquet=format_pivot(saved["parquet"], "contender", "case", str, format_parquet_cell),
    )


def render_readme(saved):
    """Return the README with its table of headline figures replaced."""
    rows = [
        [label, *format_workload(saved["workloads"][name])] for name, label in HEADLINES.items()
    ]
    table = format_table(["Job", *WORKLOAD_COLUMNS], rows) + "\n"
    return re.sub(
        r"^\| Job \|.*\n(\|.*\n)*", table, (ROOT / "README.md").read_text("utf-8"), flags=re.M
    )


def read_results():
    return json.loads((ROOT / RESULTS_PATH).read_text("utf-8"))


if __name__ == "__main__":
    (ROOT / "docs/benchmarks.md").write_text(render_page(read_results()), "utf-8")
    (ROOT / "README.md").write_text(render_readme(read_results()), "utf-8")
