"""The benchmark command runs, compares answers and saves its results. No timing is checked."""

import json
import subprocess
import sys

from locations import ROOT


def test_benchmark_runs_at_small_size(tmp_path, quick_environment):
    output_path = tmp_path / "results.json"
    options = ["--device", "cpu", "--scale", "0.01", "--out", str(output_path)]
    command = [sys.executable, "-m", "benchmarks", "dense-hc3-jax", "single-small", *options]
    subprocess.run(
        command,
        cwd=ROOT,
        env=quick_environment,
        check=True,
        capture_output=True,
    )
    results = json.loads(output_path.read_text())["workloads"]
    assert list(results) == ["dense-hc3-jax", "single-small"]
    assert results["single-small"]["peers"]["statsmodels"]["difference"] < 1e-9
    assert results["dense-hc3-jax"]["agree"]


def test_gpu_benchmark_runs_at_small_size(tmp_path, quick_environment):
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--out", str(tmp_path)]
    command += ["shuffled-float32", "frame-ols"]
    subprocess.run(
        command,
        cwd=ROOT,
        env=quick_environment,
        check=True,
        capture_output=True,
    )
    assert (tmp_path / "gpu.md").read_text().count("\n| ") == 3
    assert (tmp_path / "gpu.png").stat().st_size


def test_published_figures_are_those_of_the_results_file(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import report
    from benchmarks.workloads import WORKLOADS

    saved = report.read_results()
    assert {name for _, names, _ in report.SECTIONS for name in names} == WORKLOADS.keys()
    assert (ROOT / "docs/benchmarks.md").read_text("utf-8") == report.render_page(saved)
    assert (ROOT / "README.md").read_text("utf-8") == report.render_readme(saved)
