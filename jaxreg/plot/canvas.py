"""Drawing helpers shared by the plots."""

from typing import Any

import numpy as np

MAX_POINTS = 3000


def prepare_axes(ax: Any, x_label: str, y_label: str) -> Any:
    """Label and style `ax`, or the axes of a new figure if `ax` is None."""
    if ax is None:
        from matplotlib import pyplot  # an optional extra, and slow to import

        _, ax = pyplot.subplots(layout="constrained")
    ax.set_xlabel(x_label, parse_math=False)  # a name with two $ would be parsed as mathtext
    ax.set_ylabel(y_label, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def subsample_rows(rows: np.ndarray, max_count: int = MAX_POINTS) -> np.ndarray:
    """Return at most `max_count` of `rows`, sampled with a fixed seed."""
    return (
        rows
        if len(rows) <= max_count
        else np.random.default_rng(0).choice(rows, max_count, replace=False)
    )


def draw_scatter(
    ax: Any, x: np.ndarray, y: np.ndarray, alpha: float = 0.3, color: str = "0.55", size: int = 8
) -> None:
    """Draw at most `MAX_POINTS` of the finite points."""
    rows = subsample_rows(np.flatnonzero(np.isfinite(x) & np.isfinite(y)))
    ax.scatter(x[rows], y[rows], s=size, color=color, alpha=alpha, linewidths=0)


def draw_band(
    ax: Any, x: np.ndarray, tests: dict[str, np.ndarray], label: str, level: float, **style: Any
) -> None:
    """Draw the estimates in `tests` as a line, with their pointwise confidence band."""
    low, estimate, high = (tests[name].ravel() for name in ("conf_low", "estimate", "conf_high"))
    label += f", with {level:.0%} band" * bool(np.isfinite(low).any())
    (line,) = ax.plot(x, estimate, label=label, **style)
    ax.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
