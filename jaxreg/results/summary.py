"""The printed summary of a fit: a coefficient table, or quantiles across groups."""

from collections.abc import Callable, Sequence

import numpy as np

from jaxreg.data.sample import Sample
from jaxreg.kernels.status import Status, count_statuses
from jaxreg.results.display import Page, format_number
from jaxreg.results.estimates import Estimates

_MAX_LISTED_TERMS = 8


def summarize_fit(
    estimator: str,
    terms: Sequence[str],
    sample: Sample,
    estimates: Estimates,
    vcov_type: str,
    extra_notes: Sequence[str],
    compute_tests: Callable[[float], tuple[list[str], dict[str, np.ndarray]]],
) -> Page:
    title = f"{estimator}: {sample.formula}"
    covariance_text = f"Standard errors: {vcov_type}"
    if sample.clusters:
        count_texts = map(_describe_cluster_counts, estimates.cluster_counts.T)
        clusterings = (
            f"{name} ({text})" for name, text in zip(sample.clusters, count_texts, strict=True)
        )
        covariance_text += f", clustered by {' and '.join(clusterings)}"
    if sample.weights_name is not None:
        covariance_text += f"   Weights: {sample.weights_name}"
    statistics = [_describe_row_counts(sample, estimates), covariance_text]
    if sample.effects:
        effects_text = ", ".join(
            f"{effect.name} ({len(effect.levels):,})" for effect in sample.effects
        )
        within = format_quantiles(estimates.within_r2, [0.5], 4)[0]
        within_text = f"   {'Median within' if sample.groups else 'Within'} R²: {within}"
        has_within = np.isfinite(estimates.within_r2).any()
        statistics.append(f"Fixed effects: {effects_text}" + within_text * bool(has_within))
    notes = [describe_missing_terms(terms, estimates), *extra_notes]
    counts = count_statuses(estimates.status)
    r2_label = "R²" if estimates.is_centered[estimates.nobs > 0].all() else "Uncentred R²"

    if sample.groups is None:
        (status,) = counts
        statistics.append(
            f"{r2_label}: {format_number(estimates.r2[0], 4)}   "
            f"Adjusted: {format_number(estimates.adj_r2[0], 4)}   "
            f"Sigma: {format_number(estimates.sigma[0])}   "
            f"Residual df: {max(estimates.df_resid[0], 0):,}"
        )
        names, columns = compute_tests(0.95)
        cells = [
            [format_number(v, 3 if name == "p_value" else 5) for v in values[0]]
            for name, values in columns.items()
        ]
        if status is not Status.OK:
            notes.insert(0, f"Status {status.label}: {status.explanation}.")
        return Page(
            title,
            statistics,
            ["term", *columns],
            list(zip(names, *cells, strict=True)),
            list(filter(None, notes)),
        )

    if estimates.is_centered.any() and r2_label != "R²":
        r2_label = "R² (uncentred in groups whose terms span no constant)"
    statistics.insert(
        0, f"Groups: {len(sample.groups):,} by {', '.join(map(str, sample.groups.names))}"
    )
    statistics.append(f"Median {r2_label}: {format_quantiles(estimates.r2, [0.5], 4)[0]}")
    header, rows, statuses = summarize_many_fits(
        terms, estimates.coef, estimates.se, counts, "groups"
    )
    return Page(title, statistics, header, rows, statuses + list(filter(None, notes)))


def summarize_many_fits(
    terms: Sequence[str],
    coefs: np.ndarray,
    standard_errors: np.ndarray,
    counts: dict[Status, int],
    unit_name: str,
) -> tuple[list[str], list[list[str]], list[str]]:
    """Return a table header, one row of coefficient quantiles per term, and a note per status."""
    header = ["term", unit_name, "10%", "25%", "median", "75%", "90%", "median std_error"]
    rows = [
        [
            term,
            f"{np.isfinite(coef).sum():,}",
            *format_quantiles(coef, [0.1, 0.25, 0.5, 0.75, 0.9]),
            *format_quantiles(se, [0.5]),
        ]
        for term, coef, se in zip(terms, coefs.T, standard_errors.T, strict=True)
    ]
    statuses = [
        f"{n:,} {s.label}" + (f": {s.explanation}." if s else "") for s, n in counts.items()
    ]
    return header, rows, statuses


def describe_missing_terms(terms: Sequence[str], estimates: Estimates) -> str:
    """List the terms with a NaN coefficient or standard error in an otherwise fitted group."""
    is_fitted = np.isfinite(estimates.rss)[:, None]
    is_partial = np.isin(
        estimates.status,
        (
            Status.RANK_DEFICIENT,
            Status.LEVERAGE_ONE,
            Status.DEGENERATE_VARIANCE,
            Status.AT_BOUND,
            Status.SINGULAR_JACOBIAN,
        ),
    )
    missing_masks = {
        "Not identified": is_fitted & np.isnan(estimates.coef),
        "No standard error": is_partial[:, None]
        & np.isfinite(estimates.coef)
        & np.isnan(estimates.se),
    }
    sentences = []
    for label, mask in missing_masks.items():
        counts = [(term, n) for term, n in zip(terms, mask.sum(0), strict=True) if n]
        names = [
            term if len(mask) == 1 else f"{term} (in {n:,})"
            for term, n in counts[:_MAX_LISTED_TERMS]
        ]
        suffix = f" and {len(counts) - len(names):,} more" if len(counts) > len(names) else ""
        sentences += [f"{label}: {', '.join(names)}{suffix}."] * bool(names)
    return " ".join(sentences)


def _describe_cluster_counts(counts: np.ndarray) -> str:
    low, high = counts.min(where=counts > 0, initial=counts.max()), counts.max()
    return f"{low:,} to " * bool(low < high) + f"{high:,} cluster" + "s" * bool(high != 1)


def _describe_row_counts(sample: Sample, estimates: Estimates) -> str:
    dropped = sample.dropped
    reasons = {
        "with missing values": dropped.missing,
        f"not finite in {', '.join(dropped.not_finite_terms)}": dropped.not_finite,
        "with zero weight": dropped.zero_weight,
    }
    dropped_text = ", ".join(f"{n:,} {reason}" for reason, n in reasons.items() if n)
    return f"Rows: {estimates.nobs.sum():,}" + (
        f" (dropped {dropped_text})" if dropped_text else ""
    )


def format_quantiles(values: np.ndarray, levels: list[float], digits: int = 5) -> list[str]:
    """Format the quantiles of the finite `values`; "NaN" if there are none."""
    values = values[np.isfinite(values)]
    return [
        format_number(q, digits)
        for q in (np.quantile(values, levels) if len(values) else np.nan * np.array(levels))
    ]
