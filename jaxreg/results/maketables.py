"""The attributes through which the maketables package reads a fit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxreg.data.sample import Sample
from jaxreg.results.estimates import Estimates


def make_coefficient_table(names: Sequence[str], tests: dict[str, np.ndarray]) -> pd.DataFrame:
    """Rename the 95% results of `compute_t_tests` to the columns that maketables expects."""
    columns = zip(("b", "se", "t", "p", "ci95l", "ci95u"), tests.values(), strict=False)
    index = pd.Index(names, name="Coefficient")
    return pd.DataFrame({name: values.ravel() for name, values in columns}, index)


class MaketablesMixin:
    """Implements the plug-in protocol of maketables for a fit without `by=`."""

    vcov_type: str
    names: tuple[str, ...]
    sample: Sample
    estimates: Estimates

    def _compute_tests(self, level: float) -> tuple[list[str], dict[str, np.ndarray]]:
        """Return the names of the rows of `tidy()`, and its inference columns."""
        raise NotImplementedError

    @property
    def __maketables_coef_table__(self) -> pd.DataFrame | None:
        return None if self.sample.groups else make_coefficient_table(*self._compute_tests(0.95))

    def __maketables_stat__(self, key: str) -> Any:
        if key == "se_type":
            clusters = "+".join(map(str, self.sample.clusters))
            return f"by: {clusters}" if clusters else self.vcov_type
        names = {
            "N": "nobs",
            "r2": "r2",
            "adj_r2": "adj_r2",
            "rmse": "sigma",
            "df_resid": "df_resid",
        }
        names |= {"r2_within": "within_r2"} if self.sample.effects else {}
        return getattr(self.estimates, names[key])[0].item() if key in names else None

    @property
    def __maketables_depvar__(self) -> str:
        # maketables reads this first, and would hide an exception from its coefficient table.
        if self.sample.groups:
            raise ValueError(
                f"maketables takes one fit per column; got {self.sample.group_count:,} groups. "
                "Pass [fit[key] for key in fit.groups], or mean_group(fit)."
            )
        return self.sample.outcome.text

    @property
    def __maketables_fixef_string__(self) -> str | None:
        return "+".join(effect.name for effect in self.sample.effects) or None

    @property
    def __maketables_vcov_info__(self) -> dict[str, Any]:
        return {"vcov_type": self.vcov_type, "clustervar": list(self.sample.clusters) or None}
