"""The manual's code runs, and the README and the tutorial show what theirs prints."""

import re
import shutil

import jax
import pytest
from locations import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


def read_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture
def run_code(tmp_path, monkeypatch):
    """Run in a copy of a clone's data, and keep a page's JAX settings from other tests."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    def run(code):
        settings = jax.config.values
        try:
            jax.config.update("jax_numpy_rank_promotion", "allow")
            exec(compile(code, "<manual>", "exec"), {"__file__": str(tmp_path / "examples/_.py")})
        finally:
            for name, value in jax.config.values.items():
                if value != settings.get(name, value):
                    jax.config.update(name, settings[name])

    return run


@pytest.mark.parametrize(
    "page",
    [
        page
        for page in sorted(ROOT.glob("docs/*.md"))
        if read_blocks(page) and not read_blocks(page, "text")
    ],
    ids=lambda page: page.stem,
)
def test_page_runs(page, run_code):
    for module in re.findall(r"^import (dask)", "".join(read_blocks(page)), re.M):
        pytest.importorskip(module)
    run_code("\n".join(read_blocks(ROOT / "docs/index.md") + read_blocks(page)))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "docs/tutorial.md"], ids=lambda page: page.stem
)
def test_page_shows_its_output(page, run_code, capsys):
    run_code("\n".join(read_blocks(page)))
    assert capsys.readouterr().out.split() == "".join(read_blocks(page, "text")).split()
