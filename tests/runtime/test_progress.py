import io
import sys

import jaxreg
from jaxreg.runtime import progress


def test_long_run_shows_its_progress_on_a_terminal(data, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    jaxreg.bootstrap(jaxreg.ols("y ~ x", data), 9)
    assert "Resampling" in terminal.getvalue()
