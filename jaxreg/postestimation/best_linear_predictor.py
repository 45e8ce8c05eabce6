"""The best linear predictor of a known conditional expectation function (CEF)."""

__lazy_modules__ = ["scipy.integrate"]

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from jaxtyping import Float
from scipy import special
from scipy.integrate import cubature

from jaxreg.arrays.batch import Batch, as_array, as_weights
from jaxreg.arrays.least_squares import LinearInputs, make_host_rows
from jaxreg.kernels.least_squares.host import fit_groups
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.status import JaxregWarning
from jaxreg.results.estimates import divide_or_nan, freeze_array
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, make_keyed_table
from jaxreg.runtime.threads import run_in_worker

_MAX_NORMAL_SCORE = 30  # adaptive quadrature covers the normal scores in [-30, 30]
_MAX_NODES = 10**6
_MIN_NODES_PER_DIMENSION = 8
_QUADRATURE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Report):
    """The linear projection that `best_linear_predictor` returns.

    Attributes:
        coef: The intercept, then the slopes.
        r2: The share of the variance that the projection explains: of the CEF, or of y if `mean`
            and `cov` were given.

    Example:
        >>> projection = best_linear_predictor(mean=[0, 1], cov=[[1, 0.5], [0.5, 1]])
        >>> projection.coef.tolist(), projection.r2
        ([1.0, 0.5], 0.25)
    """

    coef: Float[np.ndarray, " k"]
    r2: float

    def tidy(self) -> Table:
        """Return a pandas table with the columns `term` and `estimate`."""
        terms = ["Intercept", *(f"x{j}" for j in range(len(self.coef) - 1))]
        return make_keyed_table(
            "pandas", {}, {"term": TextColumn.cycle(terms, 1), "estimate": self.coef}
        )


def best_linear_predictor(
    cef_function: Callable[[Any], Any] | None = None,
    distribution: Any = None,
    *,
    weights: Any = None,
    mean: Any = None,
    cov: Any = None,
) -> Projection:
    """Compute the linear function with the least mean squared error for a CEF, and so for y.

    Pass either `cef_function` and `distribution`, or `mean` and `cov`.

    Args:
        cef_function: Maps an array of points, `(n,)` or `(n, d)`, to their n conditional means.
        distribution: The distribution of x: a frozen SciPy distribution, `multivariate_normal`
            included; a list of independent ones; or a sample, `(n,)` or `(n, d)`.
        weights: The row weights, if `distribution` is a sample.
        mean: The means of the x variables, then of y.
        cov: The covariance matrix of the variables in `mean`.

    Returns:
        The coefficients and the R-squared of the projection.

    Raises:
        TypeError: If the arguments are not exactly one of the two pairs.
        ValueError: If `cef_function` is not finite, the variables are collinear or have no finite
            variance, or quadrature needs too many nodes.

    Example:
        >>> from scipy import stats
        >>> best_linear_predictor(lambda x: x - x**2 / 10, stats.uniform(0, 5)).coef.round(6)
        array([0.416667, 0.5     ])
    """
    if cef_function is None and distribution is None and mean is not None and cov is not None:
        return _project_moments(
            as_array("mean", mean).astype(float), as_array("cov", cov).astype(float)
        )
    if not callable(cef_function) or distribution is None or mean is not None or cov is not None:
        raise TypeError(
            "Pass either a callable cef_function and a distribution, or mean= and cov=."
        )

    def evaluate_cef(points: np.ndarray) -> np.ndarray:
        result = run_in_worker(lambda: np.asarray(cef_function(points), float))
        if result.shape not in ((len(points),), (len(points), 1), ()):
            raise ValueError(
                f"cef_function returned shape {result.shape} for points of shape {points.shape}; "
                "it must return one value per row. The variables are the columns."
            )
        if not np.isfinite(result).all():
            raise ValueError("cef_function is not finite on the support of distribution.")
        return np.broadcast_to(result.ravel(), len(points))

    is_margin_list = isinstance(distribution, list | tuple) and any(
        hasattr(d, "support") for d in distribution[:1]
    )
    margins = list(map(_as_frozen_distribution, distribution if is_margin_list else [distribution]))
    if not hasattr(margins[0], "ppf") and not hasattr(distribution, "cov_object"):
        points = np.asarray(as_array("The sample", distribution), float)
        return _project_points(points, evaluate_cef(points), as_weights(weights))
    if weights is not None:
        raise ValueError("weights= goes with a sample; distribution is a SciPy distribution.")
    if hasattr(margins[0], "ppf") and not all(0 < margin.var() < np.inf for margin in margins):
        raise ValueError("Each variable in distribution needs a nonzero, finite variance.")
    if len(margins) == 1 and hasattr(margins[0], "ppf") and not hasattr(margins[0], "pmf"):
        result, is_accurate = _project_by_adaptive_quadrature(evaluate_cef, margins[0])
    else:
        grids = (
            _make_quadrature_grid(distribution, margins, node_fraction)
            for node_fraction in (1, 0.75)
        )
        result, coarse_result = (
            _project_points(points, evaluate_cef(points), masses) for points, masses in grids
        )
        is_accurate = np.allclose(
            result.coef,
            coarse_result.coef,
            _QUADRATURE_TOLERANCE,
            _QUADRATURE_TOLERANCE * abs(result.coef).max(),
        )
    if not is_accurate:
        warnings.warn(
            "The quadrature has fewer than six correct digits, as for a function with jumps or "
            "without a variance. Pass a large sample instead.",
            JaxregWarning,
            2,
        )
    return result


def _as_frozen_distribution(margin: Any) -> Any:
    """Adapt a SciPy random variable, such as `stats.Normal()`, to the frozen distribution API."""
    if not hasattr(margin, "icdf"):
        return margin
    method_names = {"ppf": "icdf", "isf": "iccdf", "var": "variance", "std": "standard_deviation"}
    method_names |= {"mean": "mean", "support": "support"}
    if hasattr(margin, "pmf") and margin.pmf(margin.median()) > 0:
        method_names["pmf"] = "pmf"
    return SimpleNamespace(
        **{
            frozen_name: getattr(margin, variable_name)
            for frozen_name, variable_name in method_names.items()
        }
    )


def _project_points(points: np.ndarray, values: np.ndarray, weights: Any) -> Projection:
    """Compute the projection by weighted least squares of `values` on `points`."""
    X = np.column_stack([np.ones(len(points)), points])
    batch = Batch.from_arrays(
        X, ("The function's values", values), {"weights": weights}, share=False
    )
    source, grouping, _ = make_host_rows(LinearInputs(X, values, weights), batch, None, np.float64)
    fit: Any = fit_groups(source, grouping, SolveOptions(None, include_description=True))
    if np.isnan(fit.coef).any():
        raise ValueError("The points must be finite, and their variables not collinear.")
    r2 = 1 - divide_or_nan(fit.rss, fit.description.centered_tss)
    return Projection(freeze_array(fit.coef[0, 0]), r2.item())


def _project_moments(mean: np.ndarray, cov: np.ndarray) -> Projection:
    """Solve the population normal equations, scaled to correlations so that units cancel."""
    if (
        mean.ndim != 1
        or len(mean) < 2
        or cov.shape != 2 * mean.shape
        or not np.allclose(cov, cov.T, atol=0)
    ):
        raise ValueError(
            "mean must hold the means of x and then y, and cov must be their symmetric covariance "
            f"matrix; got shapes {mean.shape} and {cov.shape}."
        )
    std = np.sqrt(np.where(cov.diagonal() > 0, cov.diagonal(), 1))
    correlation = cov / std / std[:, None]
    if not (
        np.linalg.eigvalsh(correlation[:-1, :-1])[0] > 1e-12
        and np.linalg.eigvalsh(correlation)[0] > -1e-8
    ):
        raise ValueError("cov must be positive semidefinite, and the x variables not collinear.")
    standardized_slopes = np.linalg.solve(correlation[:-1, :-1], correlation[:-1, -1])
    slopes = standardized_slopes * std[-1] / std[:-1]
    coef = np.append(mean[-1] - slopes @ mean[:-1], slopes)
    return Projection(freeze_array(coef), float(standardized_slopes @ correlation[:-1, -1]))


def _compute_quantiles(margin: Any, scores: np.ndarray) -> np.ndarray:
    """Map standard normal `scores` to quantiles of `margin`, accurately in both tails."""
    tail = special.ndtr(-abs(scores))
    return np.where(scores < 0, margin.ppf(tail), margin.isf(tail))


def _project_by_adaptive_quadrature(
    evaluate_cef: Callable[[np.ndarray], np.ndarray], margin: Any
) -> tuple[Projection, bool]:
    """Integrate over normal scores; return the projection and whether it meets the tolerance."""
    mean, std = margin.mean(), margin.std()
    probe_values = evaluate_cef(_compute_quantiles(margin, np.linspace(-3, 3, 25)))
    offset, scale = np.median(probe_values), np.ptp(probe_values) or 1

    def evaluate_integrand(scores: np.ndarray) -> np.ndarray:
        x = _compute_quantiles(margin, scores[:, 0])
        # In the tails, a quantile rounds to the support's boundary, where log(x) is infinite.
        in_support = (x > margin.support()[0]) & (x < margin.support()[1])
        x = np.where(in_support, x, mean)
        sqrt_density = in_support * np.exp(-(scores[:, 0] ** 2) / 4) / (2 * np.pi) ** 0.25
        f = (evaluate_cef(x) - offset) / scale * sqrt_density
        return np.stack([f * sqrt_density, f * sqrt_density * (x - mean) / std, f * f], axis=1)

    breakpoints = [np.array([score]) for score in (-8.0, -4, -2, -1, 0, 1, 2, 4, 8)]
    integral = cubature(
        evaluate_integrand,
        [-_MAX_NORMAL_SCORE],
        [_MAX_NORMAL_SCORE],
        rtol=1e-12,
        atol=1e-12,
        max_subdivisions=500,
        points=breakpoints,
    )
    first_moment, cross_moment, second_moment = integral.estimate
    slope = cross_moment * scale / std
    coef = np.array([offset + first_moment * scale - slope * mean, slope])
    r2 = (
        cross_moment**2 / (second_moment - first_moment**2)
        if second_moment > first_moment**2
        else np.nan
    )
    boundary_integrand = abs(
        evaluate_integrand(np.array([[-_MAX_NORMAL_SCORE], [_MAX_NORMAL_SCORE]], float))[:, :2]
    ).max()
    return Projection(freeze_array(coef), float(r2)), bool(
        max(*integral.error[:2], boundary_integrand) < _QUADRATURE_TOLERANCE
    )


def _make_quadrature_grid(
    distribution: Any, margins: Sequence[Any], node_fraction: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and weights of a tensor product of Gauss-Hermite rules in normal scores.

    A discrete margin contributes its support. `node_fraction` scales the nodes per dimension, so
    that a coarser grid can estimate the quadrature error.
    """
    is_joint = hasattr(distribution, "cov_object")
    dimension_count = distribution.dim if is_joint else len(margins)
    nodes_per_dimension = min(int(_MAX_NODES ** (1 / dimension_count) + 1e-9), 120)
    if nodes_per_dimension < _MIN_NODES_PER_DIMENSION:
        raise ValueError(
            f"{dimension_count} variables are too many for quadrature; pass a large sample."
        )
    scores, masses = np.polynomial.hermite_e.hermegauss(int(nodes_per_dimension * node_fraction))
    scores, masses = scores[masses > 1e-15], masses[masses > 1e-15]

    def make_rule(margin: Any) -> tuple[np.ndarray, np.ndarray]:
        if not hasattr(margin, "pmf"):
            return _compute_quantiles(margin, scores), masses
        tabulated = getattr(margin, "dist", margin)
        if hasattr(tabulated, "xk"):  # any values, shifted by a frozen distribution's `loc`
            return tabulated.xk + (margin.support()[0] - tabulated.xk[0]), tabulated.pk
        low, high = margin.ppf(1e-15), margin.isf(1e-15)
        _check_node_count(high - low)
        support = low + np.arange(round(high - low) + 1)
        if np.all(support % 1 == 0):
            return support, margin.pmf(support)
        # `pmf` is zero wherever rounding makes `support - loc` a non-integer.
        return support, margin.cdf(support + 0.5) - margin.cdf(support - 0.5)

    nodes, weights = zip(
        *([(scores, masses)] * dimension_count if is_joint else map(make_rule, margins)),
        strict=True,
    )
    _check_node_count(math.prod(map(len, nodes)))
    points = np.stack([coordinate.ravel() for coordinate in np.meshgrid(*nodes)], axis=1).astype(
        float
    )
    if is_joint:
        variances, eigenvectors = np.linalg.eigh(distribution.cov)
        points = distribution.mean + points * np.sqrt(np.maximum(variances, 0)) @ eigenvectors.T
    return points[:, 0] if dimension_count == 1 else points, np.prod(
        [w.ravel() for w in np.meshgrid(*weights)], axis=0
    )


def _check_node_count(node_count: float) -> None:
    if not node_count <= 20 * _MAX_NODES:
        raise ValueError(
            f"distribution needs {node_count:.3g} quadrature nodes; the limit is "
            f"{20 * _MAX_NODES:,}. Pass a large sample."
        )
