"""Find a design's columns by the names that a caller uses for them."""

from collections.abc import Sequence

from jaxreg.formula.design import Design
from jaxreg.results.fit import Fit


def require_ols(fit: Fit, function_name: str) -> None:
    """Raise `TypeError`, naming `function_name`, unless `fit` is a linear least-squares fit."""
    if not isinstance(fit, Fit) or not fit.estimator.is_linear_least_squares:
        actual_kind = fit.estimator.name if isinstance(fit, Fit) else type(fit).__name__
        raise TypeError(f"{function_name} takes a fit made by ols, not {actual_kind}.")


def get_columns_by_term(design: Design) -> dict[str, list[int]]:
    """Return the column indices of each term, in formula order."""
    terms: dict[str, list[int]] = {}
    start = 0
    for (term, _), width in zip(design.term_blocks, design.widths, strict=True):
        # The factor after `i(period, treated)` is its own second argument.
        texts = [
            factor.text
            for factor, previous in zip(term, (None, *term), strict=False)
            if previous is None
            or previous not in design.categories
            or design.categories[previous].coding.multiplier is None
        ]
        name = ":".join(texts) or "Intercept"
        terms.setdefault(name, []).extend(range(start, start + width))
        start += width
    return terms


def find_columns(design: Design, names: str | Sequence[str]) -> list[int]:
    """Return the column indices of the terms or coefficients in `names`."""
    return find_names(design.names, names, get_columns_by_term(design))


def find_names(
    coefficients: Sequence[str],
    names: str | Sequence[str],
    terms: dict[str, list[int]] | None = None,
) -> list[int]:
    """Return the distinct column indices of `names`, ignoring whitespace and backticks."""

    def normalize_name(name: str) -> str:
        return "".join(str(name).replace("`", "").split())

    columns_by_name = (terms or {}) | {name: [j] for j, name in enumerate(coefficients)}
    columns_by_normalized_name = {
        normalize_name(name): columns for name, columns in columns_by_name.items()
    }
    indices: list[int] = []
    for name in [names] if isinstance(names, str) else names:
        if name not in columns_by_name and normalize_name(name) not in columns_by_normalized_name:
            raise ValueError(
                f"The model has no term {name!r}. It has {list(columns_by_name)[:30]}."
            )
        indices += columns_by_name.get(name) or columns_by_normalized_name[normalize_name(name)]
    if not indices:
        raise ValueError("Name at least one term.")
    return list(dict.fromkeys(indices))
