"""The effect of a change on each row's mean, and its gradient by the coefficients, by autodiff."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.data.sample import RowValues
from jaxreg.data.variables import take_rows
from jaxreg.formula.design import Values
from jaxreg.formula.expression import Name, Node, evaluate, get_comparison_dtype, walk
from jaxreg.kernels.grouping import as_slice
from jaxreg.postestimation.delta_method import DeltaMethod
from jaxreg.postestimation.marginal_effects.contrasts import Contrast, Regressors
from jaxreg.results.fit import Fit
from jaxreg.results.predictor import EFFECT_KEY, INESTIMABLE_KEY
from jaxreg.runtime import tuning
from jaxreg.runtime.chunking import pad_items
from jaxreg.runtime.compilation import jit
from jaxreg.runtime.pytrees import select_items
from jaxreg.runtime.threads import map_in_threads
from jaxreg.tracing.interpreter import interpret_or_compile
from jaxreg.tracing.program import Program, trace_program


class Scale(NamedTuple):
    by_x: bool = False  # differentiate with respect to log(x)
    by_y: bool = False  # differentiate log(mean)
    factor: float = 1  # to natural logarithms, for an outcome that is a logarithm already


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _TracedMean:
    """A traced mean, and its inputs after the coefficients."""

    program: Program = field(metadata={"static": True})
    inputs: tuple[Any, ...]

    def __call__(self, theta: Array) -> Array:
        return self.program.run([], (theta, *self.inputs), [self.program.output])[0]

    def compute_slope(self, theta: Array, input_index: int) -> Array:
        """Differentiate the mean with respect to `inputs[input_index]`, in forward mode."""

        def evaluate_at(x: Array) -> Array:
            return replace(
                self, inputs=(*self.inputs[:input_index], x, *self.inputs[input_index + 1 :])
            )(theta)

        x = self.inputs[input_index].astype(theta.dtype)
        return jax.jvp(evaluate_at, (x,), (jnp.ones_like(x),))[1]


def _compute_effects_and_gradient(
    scale: Scale, input_index: int | None, theta: Array, weights: Array, means: Any, extra: Any
) -> tuple[Array, Array]:
    """Return the effects and their weighted gradient, summed unless `theta` is per row."""

    def compute_effects(theta: Array) -> Array:
        # The value is the prediction, which includes the fixed effects; the gradient comes from the
        # traced mean.
        if "full" in means:
            traced_level = means["full"](theta) - (extra["absorbed"] * theta).sum(0)
            level = extra["level"] + (traced_level - lax.stop_gradient(traced_level))
        if "high" in means:
            effect = means["high"](theta) - means["low"](theta)
            if scale.by_y:
                effect = jnp.log1p(
                    effect / (level + (means["low"](theta) - means["observed"](theta)))
                )
        elif input_index is not None:
            effect = means["observed"].compute_slope(theta, input_index) / (
                level if scale.by_y else 1
            )
        else:
            return level
        return (effect + extra.get(INESTIMABLE_KEY, 0)) * extra.get("x", 1) * scale.factor

    with jax.default_matmul_precision("highest"):
        values, pullback = jax.vjp(compute_effects, theta)
        return values, pullback(weights)[0]


_compute_compiled = jit(_compute_effects_and_gradient, static_argnums=(0, 1))


def _run_kernel(static_args: tuple[Scale, int | None], *arrays: Any, is_eager: bool) -> Any:
    if not is_eager:
        return _compute_compiled(*static_args, *arrays)
    batch = select_items(arrays, None)
    return select_items(interpret_or_compile(_compute_effects_and_gradient, static_args, *batch), 0)


@lru_cache(maxsize=32)
def _get_trace_cache(cache_key: Any, shape: tuple[int, int], size: int) -> dict[Any, Any]:
    """Return the trace cache for `cache_key`; tracing costs as much as evaluating 200,000 rows."""
    return {}


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """Effects and gradients at fitted or new `rows`. Call its methods on a worker thread."""

    delta: DeltaMethod
    rows: RowValues
    scale: Scale

    @property
    def fit(self) -> Fit:
        return self.delta.fit

    def compute_row_effects(
        self, contrast: Contrast, index: Int[np.ndarray, " n"]
    ) -> Float[np.ndarray, "3 n"]:
        """Return the estimate, standard error and df of `contrast` at each row in `index`."""
        results, k = np.empty((3, len(index))), len(self.fit.terms)
        groups, has_effects = self._get_row_groups(index), self.depends_on_effects(contrast)

        def store_chunk(chunk: slice, effects: np.ndarray, gradient: np.ndarray) -> Any:
            results[:, chunk] = self.compute_errors(
                effects, gradient[:k].T, groups[chunk], is_rowwise=True
            )
            return gradient.T if has_effects else None

        ones = np.ones(len(index))
        gradients = list(self._map_chunks(contrast, index, ones, summed=False, finish=store_chunk))
        if has_effects and gradients:
            stacked = np.concatenate(gradients)
            weights = stacked[:, k], index, np.arange(len(index) + 1)
            self.add_effect_errors(results, stacked[:, :k], groups, weights)
        return results

    def depends_on_effects(self, contrast: Contrast) -> bool:
        """Return whether absorbed effects matter. Gradients then have a last entry for them."""
        is_level = not (contrast.settings or contrast.variable)
        is_affected = is_level or self.scale.by_y or EFFECT_KEY in self.rows.values
        return is_affected and self.fit.predictor.get_effects_predictor() is not None

    def add_effect_errors(
        self, results: Any, gradients: Any, groups: Any, weights: Any, **options: bool
    ) -> None:
        """Call `EffectErrors.add_to`, with `weights` as the three arrays of a CSR matrix."""
        matrix = scipy.sparse.csr_array(weights, (len(groups), len(self.rows.valid)))
        self.delta.effect_errors.add_to(results, gradients, groups, self.rows, matrix, **options)

    def sum_effects(
        self,
        contrast: Contrast,
        index: Int[np.ndarray, " n"],
        weights: Any,
        cells: Any,
        cell_count: int,
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "cells k"], Any]:
        """Return each row's effect, and each cell's weighted sum of gradients. `cells` is sorted.

        The last result is None, or each row's weighted derivative by its fixed effects.
        """
        predictor = self.fit.predictor
        if contrast.constant and predictor.has_constant_contrasts and not self.scale.by_y:
            bounds = np.unique(cells.searchsorted(np.arange(cell_count + 1)))
            cell_starts, row_contrast = bounds[:-1], replace(contrast, constant=False)
            totals = np.add.reduceat(weights, cell_starts)
            effects, gradients, _ = self.sum_effects(
                row_contrast, index[cell_starts], totals, cells[cell_starts], cell_count
            )
            return effects.repeat(np.diff(bounds)), gradients, None
        factors = np.empty(len(index)) if self.depends_on_effects(contrast) else None
        can_sum = (
            cell_count == len(predictor.theta) == 1 and predictor.is_linear and factors is None
        )
        effects, gradients = np.empty(len(index)), np.zeros((cell_count, predictor.theta.shape[1]))
        for chunk, effects[chunk], gradient in self._map_chunks(
            contrast, index, weights, summed=can_sum
        ):
            if factors is not None:
                gradient, factors[chunk] = gradient[:-1], gradient[-1]
            cell_starts = np.flatnonzero(np.diff(cells[chunk][: gradient.shape[1]], prepend=-1))
            gradients[cells[chunk][cell_starts]] += np.add.reduceat(gradient, cell_starts, axis=1).T
        return effects, gradients, factors

    def compute_errors(
        self,
        estimates: Any,
        gradients: Float[np.ndarray, "c k"],
        groups: Any,
        *,
        is_rowwise: bool = False,
    ) -> Float[np.ndarray, "3 c"]:
        """The estimates, their errors and their df; NaN where the data do not identify them."""
        is_identified = self.delta.is_identified(gradients, groups) & np.isfinite(estimates)
        se = self.delta.compute_errors(gradients, groups)
        df = self.delta.compute_df(gradients, groups, is_rowwise=is_rowwise)
        return np.where(is_identified, [estimates, se, df], np.nan)

    @cached_property
    def _predictions(self) -> Float[np.ndarray, " n"]:
        return self.fit.predictor.predict(self.rows)

    def _get_row_groups(self, index: np.ndarray) -> np.ndarray:
        return np.zeros(len(index), int) if self.rows.group is None else self.rows.group[index]

    @cached_property
    def _float32_comparisons(self) -> list[Node]:
        factors = Regressors(self.fit.sample).factors
        nodes = dict.fromkeys(node for factor in factors for node in walk(factor.node))
        return [node for node in nodes if get_comparison_dtype(node, self.rows.values) is not None]

    def _prepare_values(self, values: Values) -> dict[Any, Any]:
        """The traced mean is given float64, so float32 comparisons are evaluated before it."""
        bound = self.fit.sample.design.bound_calls
        comparisons = {node: evaluate(node, values, bound) for node in self._float32_comparisons}
        return self.fit.predictor.prepare_values({**values, **comparisons})

    def _collect_inputs(
        self, contrast: Contrast, index: np.ndarray
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values and varying keys of each mean that `contrast` needs, and extras.

        The means are "low" and "high" at the two settings, "observed" at the rows' values, and
        "full", which also includes the terms that do not vary.
        """
        predictor, variable = self.fit.predictor, contrast.variable
        rows = as_slice(index)
        raw = take_rows(self.rows.values, rows)
        observed = self._prepare_values(raw)
        counterfactuals = [
            self._prepare_values(raw | setting(raw)) for setting in contrast.settings or ()
        ]
        changed_keys = {
            key
            for values in counterfactuals
            for key in values
            if values[key] is not observed.get(key)
        }
        varying = frozenset(changed_keys or [variable])
        means: Any = {
            name: (values, varying)
            for name, values in zip(("low", "high"), counterfactuals, strict=False)
        }
        extra = {}
        if self.scale.by_y or not (counterfactuals or variable):
            means["full"] = observed, None
            shifts = predictor.get_absorbed_shifts(self.rows, rows)
            if self.depends_on_effects(contrast) and EFFECT_KEY not in raw:
                shifts = np.vstack([shifts, np.full(shifts.shape[1], -1)])
            extra = {"level": self._predictions[rows], "absorbed": shifts}
        if self.scale.by_y or (variable and not counterfactuals):
            means["observed"] = observed, varying
        if self.scale.by_x and variable:
            extra["x"] = raw[variable] / np.float64(contrast.step)
        if unknown := [
            values[INESTIMABLE_KEY]
            for values in counterfactuals or [observed]
            if INESTIMABLE_KEY in values
        ]:
            extra[INESTIMABLE_KEY] = sum(unknown)
        return means, extra

    def _map_chunks(
        self,
        contrast: Contrast,
        index: np.ndarray,
        weights: Any,
        *,
        summed: bool,
        finish: Callable[..., Any] = lambda *results: results,
    ) -> Iterator[Any]:
        """Yield `finish(chunk, effects, gradient)` for each `chunk`, a slice of `index`."""
        if not len(index):
            return iter(())
        theta, k = self.fit.predictor.theta, len(self.fit.terms)
        if has_shift := self.depends_on_effects(contrast):
            theta = np.pad(theta, ((0, 0), (0, 1)))
        is_eager = tuning.is_small_job(4 * len(index) * len(self.fit.terms))
        chunk_size = tuning.get_slope_chunk_size(len(index), len(self.fit.terms), is_eager=is_eager)

        cache_key = self.fit.predictor.cache_key
        shape = (theta.shape[1], 1 if summed else chunk_size)
        trace_cache = {} if cache_key is None else _get_trace_cache(cache_key, shape, chunk_size)

        def get_traced_mean(dtypes: tuple[tuple[Any, Any], ...], varying: Any) -> Any:
            def compute_mean(_: Any, arrays: list[Any]) -> Array:
                values = {key: array for (key, _), array in zip(dtypes, arrays[1:], strict=True)}
                coef = arrays[0][:k] if has_shift else arrays[0]
                if has_shift and EFFECT_KEY in values:
                    values[EFFECT_KEY] += arrays[0][k]
                mean = self.fit.predictor.compute_mean(coef, values, varying)
                return jnp.broadcast_to(mean, chunk_size)

            if (dtypes, varying) not in trace_cache:
                shapes = [jax.ShapeDtypeStruct(shape, np.float64)]
                shapes += [jax.ShapeDtypeStruct((chunk_size,), dtype) for _, dtype in dtypes]
                program, constants = trace_program(
                    compute_mean, [], shapes, (chunk_size,), lift_literals=True
                )
                trace_cache[dtypes, varying] = (
                    program,
                    program.inputs,
                    list(map(np.asarray, constants)),
                )
            return trace_cache[dtypes, varying]

        def get_dtypes(values: Values) -> tuple[tuple[Any, Any], ...]:
            return tuple(
                (key, np.float64 if isinstance(key, Name) else a.dtype) for key, a in values.items()
            )

        example_inputs, _ = self._collect_inputs(contrast, index[:1])
        programs = {
            name: get_traced_mean(get_dtypes(values), keys)
            for name, (values, keys) in example_inputs.items()
        }
        input_index = (
            list(example_inputs["observed"][0]).index(contrast.variable)
            if contrast.variable and not contrast.settings
            else None
        )

        def evaluate_chunk(start: int) -> Any:
            chunk = slice(start, start + chunk_size)
            inputs, extra = self._collect_inputs(contrast, index[chunk])
            row_count = len(index[chunk])

            pad = partial(pad_items, size=chunk_size, axis=-1, dtype=np.float64)
            means = {}
            for name, (values, _) in inputs.items():
                program, used_inputs, constants = programs[name]
                arrays = (
                    pad(values[key], dtype=dtype)
                    if position in used_inputs or position - 1 == input_index
                    else None
                    for position, (key, dtype) in enumerate(get_dtypes(values), 1)
                )
                means[name] = _TracedMean(program, (*arrays, *constants))
            row_theta = (
                theta.T if len(theta) == 1 else theta.T.take(self._get_row_groups(index[chunk]), 1)
            )
            arguments = (
                pad(weights[chunk], fill=0),
                means,
                {key: pad(a) for key, a in extra.items()},
            )
            outputs = _run_kernel(
                (self.scale, input_index),
                row_theta if summed else pad(row_theta),
                *arguments,
                is_eager=is_eager,
            )
            effects, gradient = (np.asarray(output)[..., :row_count] for output in outputs)
            if not summed and np.isnan(gradient).any():  # as for a power with a base of zero
                gradient = np.where(np.isnan(gradient) & np.isfinite(effects), 0, gradient)
            return finish(chunk, effects, gradient)

        return map_in_threads(evaluate_chunk, range(0, len(index), chunk_size))
