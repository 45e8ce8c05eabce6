"""Detection of partitioned inputs, and checks of which options they support."""

__lazy_modules__ = ["jaxreg.partitioned.dataset", "pyarrow.dataset"]

import sys
from collections.abc import Callable, Mapping
from typing import Any

import narwhals as nw
import pyarrow.dataset as ds

from jaxreg.data.model_spec import ColumnRoles, ModelSpec
from jaxreg.formula.expression import Name
from jaxreg.formula.parse import Formula
from jaxreg.kernels.covariance.spec import CovarianceSpec
from jaxreg.partitioned.base import PartitionedData
from jaxreg.partitioned.dataset import DatasetPartitions
from jaxreg.partitioned.keys import KeyMerger
from jaxreg.partitioned.reader import PartitionReader, fit_design


def as_partitioned(data: Any) -> PartitionedData | None:
    """Wrap a Dask DataFrame or PyArrow dataset; return None for in-memory data."""
    if nw.dependencies.is_dask_dataframe(data):
        from jaxreg.partitioned.dask_frame import DaskPartitions

        return DaskPartitions.from_frame(data)
    is_dataset = "pyarrow.dataset" in sys.modules and isinstance(data, ds.Dataset)
    return DatasetPartitions(data) if is_dataset else None


def can_shuffle(partitions: PartitionedData, roles: ColumnRoles) -> bool:
    """Return whether a Dask shuffle can collect each `by` group in one partition."""
    return bool(roles.by) and not isinstance(partitions, DatasetPartitions)


def require_shuffle(partitions: PartitionedData, roles: ColumnRoles, function_name: str) -> None:
    if isinstance(partitions, DatasetPartitions):
        raise TypeError(
            f"{function_name} cannot stream a PyArrow dataset; only ols can. Pass a Dask "
            "DataFrame and by=, or load the columns with dataset.to_table(columns=[...])."
        )
    if not roles.by:
        raise ValueError(
            f"{function_name} on a Dask DataFrame needs by=; only ols can pool its partitions. "
            "For one fit of all the rows, call .compute() on the columns first."
        )


def open_partitions(
    partitions: PartitionedData,
    formula: Formula,
    roles: ColumnRoles,
    functions: Mapping[str, Callable[..., Any]],
    hint: str = "",
) -> tuple[PartitionedData, PartitionReader]:
    """Select the model's columns, and return them with a reader for the full-data design."""
    schema_frame = partitions.get_schema_frame()
    schema_frame.hint = hint
    if roles.panel or any(
        "^" in str(name) and name not in schema_frame.names for name in roles.clusters
    ):
        raise ValueError(
            "panel=, and a^b in cluster=, need the data in memory. On a dataset or Dask, add the "
            "lags or the combined key as columns."
        )
    factor_nodes = {factor.node for term in formula.terms for factor in term}
    columns = ModelSpec.from_formula(formula, schema_frame, roles, functions).list_columns(
        schema_frame
    )
    schema_frame = partitions.get_schema_frame(
        [name for name in columns if Name(str(name)) in factor_nodes]
    )
    partitions = partitions.select_columns(columns)
    spec = ModelSpec.from_formula(formula, schema_frame, roles, functions)
    return partitions, fit_design(partitions, spec, KeyMerger(schema_frame, columns))


def check_covariance(covariance: CovarianceSpec) -> None:
    if covariance.is_hac:
        raise ValueError(
            "Newey-West errors (vcov='NW') need the data in memory, not a dataset or Dask. Load "
            "the columns first, with dataset.to_table() or frame.compute()."
        )
