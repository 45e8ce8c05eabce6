"""Wald tests of restrictions written as text, by the delta method."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxreg.formula.expression import (
    Call,
    Constant,
    Name,
    Node,
    check_call,
    evaluate,
    is_condition,
    parse_expression,
    walk,
)
from jaxreg.formula.limits import check_length
from jaxreg.kernels.status import JaxregWarning
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.linearization import require_regression
from jaxreg.postestimation.terms import find_columns
from jaxreg.results.estimates import (
    adjust_families,
    adjust_p_values,
    compute_f_p_value,
    compute_t_tests,
    freeze_array,
)
from jaxreg.results.fit import Fit
from jaxreg.results.report import Report
from jaxreg.results.tables import Table, TextColumn, drop_single_group_axis, make_group_table
from jaxreg.runtime.threads import run_in_worker
from jaxreg.tracing.interpreter import interpret_or_compile


@dataclass(frozen=True, eq=False, repr=False)
class Wald(Report):
    """The joint F test that `wald` returns.

    With `by=`, the attributes from `estimate` on have a leading group axis.

    Attributes:
        fit: The tested fit.
        restrictions: The label of each restriction.
        null: Each restriction's value under the null hypothesis.
        estimate: The left side if the right side is a number; otherwise left minus right, with a
            `null` of zero.
        se: The delta-method standard errors of `estimate`.
        df: The degrees of freedom of each restriction's t test.
        statistic: The F statistic: the Wald statistic divided by the number of restrictions, q.
        df_resid: The denominator's degrees of freedom.
        scale: The factor that allows for the noise in a robust covariance; at most 1.
        p_value: The probability that F(q, `df_resid`) exceeds `scale * statistic`.
        adjust: The method of the correction for multiple tests, or None.
        p_adjusted: `p_value`, corrected across the groups; None without `adjust`.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, vcov="iid")
        >>> wald(fit, "x = 2").estimate.round(2)
        array([2.2])
    """

    fit: Fit
    restrictions: list[str]
    null: Float[np.ndarray, " q"]
    estimate: Float[np.ndarray, "*g q"]
    se: Float[np.ndarray, "*g q"]
    df: Float[np.ndarray, "*g q"]
    statistic: Any
    df_resid: Any
    scale: Any
    p_value: Any
    adjust: str | None
    p_adjusted: Any

    def tidy(self, level: float = 0.95) -> Table:
        """Return a row per restriction, with its t test and its interval at `level`."""
        estimate, se, df = np.atleast_2d(self.estimate, self.se, self.df)
        tests = compute_t_tests(estimate, se, df, level, self.null)
        if self.adjust is not None:
            is_grouped = self.fit.sample.groups is not None
            tests["p_adjusted"] = adjust_families(
                tests["p_value"], self.adjust, is_grouped=is_grouped
            )
        terms = TextColumn.cycle(self.restrictions, len(estimate))
        return make_group_table(self.fit.sample, {"term": terms, **tests}, len(self.null))

    def glance(self) -> Table:
        """Return the joint test, with a row per group."""
        statistic, df_resid, p_value, scale = np.atleast_1d(
            self.statistic, self.df_resid, self.p_value, self.scale
        )
        columns = {"statistic": statistic, "df": np.full(len(statistic), len(self.null))}
        columns |= {"df_resid": df_resid, "p_value": p_value, "scale": scale}
        if self.adjust is not None:
            columns["p_adjusted"] = np.atleast_1d(self.p_adjusted)
        return make_group_table(self.fit.sample, columns)

    def __repr__(self) -> str:
        if self.fit.sample.groups is not None:
            return super().__repr__()
        joint_test = f"F({len(self.null)}, {self.df_resid:.6g}) = {self.statistic:.5g}"
        joint_test += f" times {self.scale:.3g}" * (self.scale < 1)
        return f"{super().__repr__()}\n{joint_test}, p = {self.p_value:.3g}"


def wald(fit: Fit, restrictions: str | Sequence[str], *, adjust: str | None = None) -> Wald:
    """Test linear or nonlinear restrictions on the coefficients, with the fit's covariance.

    Args:
        fit: Any fit.
        restrictions: Equations in the names of `fit.terms`, such as `"log(K) + log(L) = 1"` or
            `"-exper / (2 * I(exper**2)) = 20"`. Give several as a list, with commas between, or
            chained as `"a = b = 0"`. Without `=`, the right side is zero. The name of a term,
            such as `"C(region)"`, sets all its coefficients to zero.
        adjust: "holm" or "bh" (Benjamini-Hochberg) adds `p_adjusted` to both tables. A family is
            one test across the groups or outcomes or, for a single fit, its restrictions.

    Returns:
        The joint F test, and each restriction's estimate and standard error.

    Raises:
        TypeError: If `fit` is not a single fit, or a restriction is not a string.
        ValueError: If a restriction cannot be parsed or names no coefficient.

    Example:
        >>> from jaxreg import ols
        >>> fit = ols("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 3, 4, 8]}, vcov="iid")
        >>> round(wald(fit, "x = 2").statistic, 2)
        0.22
    """
    if not isinstance(fit, Fit):
        require_regression(fit, "wald")
    fit.estimator.require_covariance("wald")
    texts = [restrictions] if isinstance(restrictions, str) else list(restrictions)
    texts = [part for text in texts for part in _expand_term(text, fit)]
    parsed = [restriction for text in texts for restriction in _parse_restrictions(text, fit.terms)]
    if not parsed:
        raise ValueError('Give at least one restriction, such as "x = 0".')
    labels, nodes, null = map(list, zip(*parsed, strict=True))
    names = [Name(f"_{j}") for j in range(len(fit.terms))]
    is_referenced = np.array([[name in walk(node) for name in names] for node in nodes])
    used_columns = np.flatnonzero(is_referenced.any(0))

    def differentiate(coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        used_names = tuple(names[j] for j in used_columns)
        derivatives, estimate = interpret_or_compile(
            _differentiate_restrictions, (tuple(nodes), used_names), coef[:, used_columns]
        )
        estimate = estimate.copy()
        # A NaN coefficient propagates only to the restrictions that reference it.
        jacobian = np.zeros((*estimate.shape, len(names)))
        jacobian[..., used_columns] = np.where(is_referenced[:, used_columns], derivatives, 0)
        return jacobian.reshape(-1, len(names)), estimate

    def compute_test() -> tuple[np.ndarray, ...]:
        coef, delta = fit.estimates.coef, DeltaMethod(fit)
        groups, is_missing = np.arange(len(coef)).repeat(len(nodes)), np.isnan(coef)
        theta = np.where(is_missing, fit.predictor.theta, coef)
        gradients, estimate = differentiate(theta)
        if (has_missing := is_missing @ is_referenced.T).any():
            # An estimable function has an estimable gradient at every point. `theta` has zeros
            # for aliased terms, which can hide a dependence on them, so a second point is checked.
            offsets = abs(theta).max(1, keepdims=True) * np.linspace(1e-3, 2e-3, len(names))
            is_estimable = delta.is_identified(gradients, groups)
            is_estimable &= delta.is_identified(
                differentiate(theta + is_missing * offsets)[0], groups
            )
            estimate[has_missing & ~is_estimable.reshape(estimate.shape)] = np.nan
        se = delta.compute_errors(gradients, groups).reshape(estimate.shape)
        se = np.where((se > 0) & np.isfinite(estimate), se, np.nan)
        df, jacobian = delta.compute_df(gradients, groups), gradients.reshape(*se.shape, -1)
        statistic = delta.compute_f_statistic(estimate - null, jacobian)
        return estimate, se, df.reshape(se.shape), statistic, *delta.compute_f_reference(jacobian)

    estimate, se, df, statistic, df_resid, scale = run_in_worker(compute_test)
    if nan_count := np.count_nonzero(np.isnan(statistic)):
        location = (
            "" if fit.sample.groups is None else f" in {nan_count:,} of {len(statistic):,} groups"
        )
        warnings.warn(
            f"The test is NaN{location}: a restriction is not estimable, has no "
            "variance, or follows from the others, or there are too few clusters to test "
            "that many.",
            JaxregWarning,
            2,
        )
    p_value = compute_f_p_value(len(null), df_resid, scale * statistic)
    results = (
        drop_single_group_axis(fit.sample, freeze_array(a))
        for a in (estimate, se, df, statistic, df_resid, scale, p_value)
    )
    adjusted = None
    if adjust is not None:
        adjusted = drop_single_group_axis(
            fit.sample, freeze_array(adjust_p_values(p_value, adjust))
        )
    return Wald(fit, labels, freeze_array(np.array(null)), *results, adjust, adjusted)  # type: ignore[call-arg]


def _differentiate_restrictions(
    nodes: tuple[Node, ...], names: tuple[Name, ...], coef: Float[Any, " used"]
) -> Any:
    """Return the Jacobian of the restrictions' left sides, and their values."""

    def evaluate_restrictions(coef: jax.Array) -> tuple[jax.Array, jax.Array]:
        values: Any = dict(zip(names, coef, strict=True))
        result = jnp.stack([evaluate(node, values, {}, jnp) for node in nodes])
        return result, result

    return jax.jacfwd(evaluate_restrictions, has_aux=True)(coef)


def _expand_term(text: Any, fit: Fit) -> list[Any]:
    """Return a restriction per coefficient if `text` names a term with several; else `[text]`."""
    design = fit.sample.design
    if isinstance(text, str) and design.names == fit.terms[: len(design.names)]:
        with suppress(ValueError):
            columns = find_columns(design, re.sub(r"\s*=\s*0\s*$", "", text))
            return [f"`{fit.terms[j]}`" for j in columns] if text not in fit.terms else [text]
    return [text]


def _parse_restrictions(text: str, terms: list[str]) -> list[tuple[str, Node, float]]:
    """Return each restriction's label, expression in placeholders `_0`, `_1`, ..., and null."""
    if not isinstance(text, str):
        raise TypeError(f'A restriction is text such as "x = 0", not {type(text).__name__}.')
    check_length(text)

    def make_term_pattern(term: str) -> str:
        tokens = re.findall(r"\w+|\S", term)
        spaced_pattern = r"\s*".join(map(re.escape, tokens))
        return rf"`{re.escape(term)}`|(?<![\w.]){spaced_pattern}(?![\w.(\[])"

    # Longest first, so that `x:z` does not match `x`. A name that starts with a digit needs
    # backticks.
    order = sorted(range(len(terms)), key=lambda j: -len(terms[j]))
    patterns = (
        f"`{re.escape(terms[j])}`" if terms[j][0].isdigit() else make_term_pattern(terms[j])
        for j in order
    )
    pattern = "|".join(f"({item})" for item in patterns)
    # reserved for the placeholders
    if not terms or re.search(r"\b_\d+\b", re.sub(pattern, " ", text)):
        raise ValueError(f"The restriction {text!r} names no coefficient of {terms[:30]}.")
    source = re.sub(pattern, lambda match: f"_{order[(match.lastindex or 1) - 1]}", text)

    def restore_names(part: str) -> str:
        return re.sub(r"\b_(\d+)\b", lambda match: terms[int(match[1])], part).strip()

    placeholders = {Name(f"_{j}") for j in range(len(terms))}

    def parse_side(part: str) -> Node:
        try:
            node = parse_expression(part)
            for item in walk(node):
                if is_condition(item):
                    raise ValueError("only equalities can be tested")
                if isinstance(item, Constant) and not isinstance(item.value, int | float):
                    raise ValueError(f"{item.value!r} is not a number")
                if isinstance(item, Call):
                    check_call(item, in_formula=False)
                elif not isinstance(item, Constant) and item not in placeholders:
                    raise ValueError(f"{item.name!r} is not a coefficient")
        except ValueError as error:
            raise ValueError(
                f"Cannot read the restriction {text!r}: {restore_names(str(error)).rstrip('.')}. "
                f"The coefficients are {terms[:30]}."
            ) from None
        return node

    restrictions = []
    for equation in _split_equations(source):
        *left_sides, right = (
            parts if len(parts := re.split(r"(?<![<>!])==?", equation)) > 1 else (equation, "0")
        )
        for left in left_sides:
            node, right_node, null = parse_side(left), parse_side(right), 0.0
            if placeholders.isdisjoint(walk(right_node)):
                null = float(evaluate(right_node, {}, {}))
            else:
                node = Call("subtract", (node, right_node))
            if placeholders.isdisjoint(walk(node)):
                raise ValueError(f"The left side of {text!r} names no coefficient.")
            restrictions.append((f"{restore_names(left)} = {restore_names(right)}", node, null))
    return restrictions


def _split_equations(source: str) -> list[str]:
    """Split `source` at the commas outside parentheses and brackets."""
    parts, depth = [""], 0
    for character in source:
        depth += (character in "([") - (character in ")]")
        if character == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts
