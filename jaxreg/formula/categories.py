"""Categorical factors: levels, contrast coding and dummy columns."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import contrasts
from jaxtyping import Float, Int

from jaxreg.formula.expression import Call, Constant, Name, Node, format_expression, get_literal

_CONTRASTS: dict[str, Any] = {
    "contr.treatment": contrasts.TreatmentContrasts,
    "contr.SAS": contrasts.SASContrasts,
    "contr.sum": contrasts.SumContrasts,
    "contr.helmert": contrasts.HelmertContrasts,
    "contr.diff": contrasts.DiffContrasts,
    "contr.poly": contrasts.PolyContrasts,
    "Treatment": contrasts.TreatmentContrasts,
    "Sum": contrasts.SumContrasts,
}


@dataclass(frozen=True)
class Coding:
    """The parsed arguments of `C(variable, contrasts, levels=...)`."""

    variable: Node
    contrasts: Any
    levels: tuple[Any, ...] | None
    # For `i(variable, multiplier, ref=...)`:
    references: tuple[Any, ...] | None = None  # None for `C()`
    multiplier: Node | None = None

    @staticmethod
    def from_node(node: Node) -> "Coding":
        """Parse a `C()` or `i()` call. A bare column gets treatment contrasts."""
        if not isinstance(node, Call):
            return Coding(node, contrasts.TreatmentContrasts(), None)
        if node.function == "i":
            options = dict(node.options)
            if (
                not 1 <= len(node.args) <= 2
                or options.keys() - {"ref"}
                or any(isinstance(arg, Constant) for arg in node.args)
            ):
                raise ValueError("write i(period), or i(period, treated, ref=2005)")
            references = get_literal(options.get("ref", Constant(())))
            references = references if isinstance(references, tuple) else (references,)
            return Coding(
                node.args[0], contrasts.TreatmentContrasts(), None, references, *node.args[1:]
            )
        arguments = dict(zip(("data", "contrasts"), node.args, strict=False)) | dict(node.options)
        if not 1 <= len(node.args) <= 2 or arguments.keys() - {"data", "contrasts", "levels"}:
            raise ValueError(
                "write C(variable), C(variable, contrasts) or C(variable, levels=[...])"
            )
        contrast_call = arguments.get("contrasts", Name("contr.treatment"))
        contrast_call = (
            Call(contrast_call.name, ()) if isinstance(contrast_call, Name) else contrast_call
        )
        if not isinstance(contrast_call, Call) or contrast_call.function not in _CONTRASTS:
            raise ValueError(f"the contrasts must be one of {', '.join(_CONTRASTS)}")
        options = {
            {"reference": "base"}.get(key, key): get_literal(value)
            for key, value in contrast_call.options
        }
        scheme = _CONTRASTS[contrast_call.function](
            *map(get_literal, contrast_call.args), **options
        )
        return Coding(
            arguments["data"], scheme, get_literal(arguments.get("levels", Constant(None)))
        )


@dataclass(frozen=True, eq=False)
class Categories:
    """A categorical factor's coding and its levels in the estimation sample."""

    coding: Coding
    levels: np.ndarray
    # For `i()`, the levels that have a column whatever the other terms span.
    retained: Int[np.ndarray, " columns"] | None = None

    @staticmethod
    def from_labels(coding: Coding, labels: np.ndarray) -> "Categories":
        """Order the observed `labels` by `coding.levels`, if given."""
        if coding.levels is not None:
            level_indices = find_indices(np.fromiter(coding.levels, object), labels)
            if (level_indices < 0).any():
                raise ValueError(f"levels= lacks {labels[level_indices < 0].tolist()[0]!r}")
            labels = labels[level_indices.argsort()]
        if not coding.references and coding.multiplier is None:
            return Categories(coding, labels)
        categories = Categories(coding, labels)
        if (categories.reference_indices < 0).any():
            missing = (coding.references or ())[categories.reference_indices.argmin()]
            raise ValueError(f"ref={missing!r} is not among the levels {categories.labels[:30]}")
        return replace(
            categories, retained=np.delete(np.arange(len(labels)), categories.reference_indices)
        )

    @cached_property
    def reference_indices(self) -> Int[np.ndarray, " references"]:
        references = list(self.coding.references or ())
        if self.levels.dtype.kind == "M":
            return pd.DatetimeIndex(self.levels).get_indexer(pd.DatetimeIndex(references))
        return find_indices(self.levels, np.fromiter(references, object))

    def omit_others(self, labels: np.ndarray) -> "Categories":
        """Keep the columns of `labels` only, since those of other levels would be all zero."""
        assert self.retained is not None
        return replace(
            self, retained=np.intersect1d(self.retained, find_indices(self.levels, labels))
        )

    def get_width(self, *, reduced: bool) -> int:
        return len(self.levels) - reduced if self.retained is None else len(self.retained)

    @cached_property
    def labels(self) -> list[Any]:
        if self.levels.dtype.kind == "M" and self.levels.dtype != "datetime64[D]":
            return list(pd.DatetimeIndex(self.levels))
        return self.levels.tolist()

    def get_column_names(self, text: str, *, reduced: bool) -> list[str]:
        if self.coding.references is not None:
            indices = range(reduced, len(self.levels)) if self.retained is None else self.retained
            return [f"{format_expression(self.coding.variable)}::{self.labels[i]}" for i in indices]
        scheme = self.coding.contrasts
        pattern = scheme.get_factor_format(self.labels, reduced_rank=reduced)
        fields = scheme.get_coding_column_names(self.labels, reduced_rank=reduced)
        return [pattern.format(name=text, field=field) for field in fields]

    @cached_property
    def _contrast_matrix(self) -> Float[np.ndarray, "levels-1 levels"]:
        matrix = self.coding.contrasts.get_coding_matrix(self.labels, reduced_rank=True)
        return np.ascontiguousarray(matrix.to_numpy(np.float64).T)

    def encode(self, xp: Any, codes: Int[np.ndarray, " n"], *, reduced: bool) -> Any:
        """Map level `codes` to contrast columns if `reduced`, else to one-hot columns."""
        if self.retained is not None:
            return xp.asarray(codes[None] == self.retained[:, None], dtype=xp.float64)
        if reduced:
            return xp.take(self._contrast_matrix, codes, axis=1)
        return xp.asarray(codes[None] == np.arange(len(self.levels))[:, None], dtype=xp.float64)


def find_indices(levels: np.ndarray, values: np.ndarray) -> Int[np.ndarray, " n"]:
    """Return the index of each of `values` in `levels`, or -1 if it is absent."""
    if "b" in (levels.dtype.kind, values.dtype.kind):  # pandas would never match True with 1
        levels, values = (
            array.astype(np.int8) if array.dtype == bool else array for array in (levels, values)
        )
    return pd.Index(levels, tupleize_cols=False).get_indexer(pd.Index(values, tupleize_cols=False))
