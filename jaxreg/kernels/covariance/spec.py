"""Parse `vcov=`, `cluster=`, `lags=`, `order=` and `df=` into a covariance specification."""

from dataclasses import dataclass

import numpy as np

# Each robust kind divides a squared residual by (1 - leverage) to this power.
LEVERAGE_POWER = {"HC0": 0, "HC1": 0, "HC2": 1, "HC3": 2}
CLUSTER_KINDS = ("CR1", "CR3")
MAX_LAGS = 10**6


@dataclass(frozen=True)
class CovarianceSpec:
    """A validated choice of covariance estimator."""

    kind: str  # "iid", "HC0" to "HC3", "CR1", "CR3", "NW", or an estimator's, such as "Powell"
    lags: int | None = None  # for "NW"; None selects them by the number of periods
    is_default: bool = False
    is_conventional: bool = False  # `df="conventional"`
    is_two_way: bool = False

    @property
    def leverage_power(self) -> int:
        return 2 if self.is_jackknife else LEVERAGE_POWER.get(self.kind, 0)

    @property
    def needs_row_leverage(self) -> bool:
        return bool(LEVERAGE_POWER.get(self.kind))

    @property
    def is_jackknife(self) -> bool:
        return self.kind in ("HC3", "CR3")

    @property
    def is_classical(self) -> bool:
        return self.kind == "iid"

    @property
    def has_effective_df(self) -> bool:
        return not (self.is_classical or self.is_conventional)

    @property
    def is_rowwise_sandwich(self) -> bool:
        return self.kind in LEVERAGE_POWER

    @property
    def is_hac(self) -> bool:
        return self.kind == "NW"

    @property
    def has_dependent_rows(self) -> bool:
        return self.kind in (*CLUSTER_KINDS, "NW")


def parse_covariance_kind(
    vcov: object, cluster_count: int | None, *, allows_hac: bool = False
) -> str | None:
    """Return the canonical kind, or None if neither `vcov` nor clusters are given.

    `cluster_count` is the number of cluster variables, or None if the caller has no `cluster=`.
    """
    kinds = {kind: kind for kind in ("iid", *LEVERAGE_POWER)}
    kinds |= {} if cluster_count is None else {kind: kind for kind in CLUSTER_KINDS}
    kinds |= {"NW": "NW", "HAC": "NW"} if allows_hac else {}
    kind = {name.lower(): kind for name, kind in kinds.items()}.get(str(vcov).lower())
    if vcov is not None and kind is None:
        raise ValueError(
            f"vcov must be one of {', '.join(kinds)}, not {vcov!r}"
            + ("." if cluster_count is None else "; for clustered errors pass cluster=.")
        )
    if not cluster_count:
        if kind in CLUSTER_KINDS:
            raise ValueError(f"vcov={vcov!r} requires cluster=; got cluster=None.")
        return kind
    if cluster_count > 2:
        raise ValueError(f"cluster takes one or two variables; got {cluster_count}.")
    if kind == "CR3":
        if cluster_count > 1:
            raise ValueError("vcov='CR3' takes one cluster variable; got 2. Use vcov='CR1'.")
        return kind
    # HC3 is accepted because it is the documented default, and HC1 because CR1 generalizes it.
    if kind not in (None, "CR1", "HC1", "HC3"):
        raise ValueError(f"cluster= takes vcov='CR1' or 'CR3', so it conflicts with vcov={vcov!r}.")
    return "CR1"


def parse_covariance(
    vcov: object,
    lags: object,
    df: object,
    *,
    cluster_count: int,
    has_order: bool,
    effect_count: int,
) -> CovarianceSpec:
    """Validate the covariance options of a frame estimator with `effect_count` fixed effects."""
    requested_kind = parse_covariance_kind(vcov, cluster_count, allows_hac=True)
    if requested_kind != "NW" and (lags is not None or has_order):
        option = "order=" if lags is None else f"lags={lags!r}"
        raise ValueError(f"{option} requires vcov='NW'; got vcov={vcov!r}.")
    if requested_kind == "NW" and effect_count and not has_order:
        raise ValueError(
            f"vcov={vcov!r} with fixed effects requires order=, the time column; the row order of "
            "a panel is not a time order."
        )
    kind = requested_kind or ("HC1" if effect_count > 1 else "HC3")
    return CovarianceSpec(
        kind,
        None if lags is None else check_lags(lags),
        is_default=requested_kind is None,
        is_conventional=parse_df(df) == "conventional",
        is_two_way=cluster_count == 2,
    )


def parse_df(df: object) -> str:
    if not isinstance(df, str) or df not in ("effective", "conventional"):
        raise ValueError(f'df must be "effective" or "conventional", not {df!r}.')
    return df


def check_lags(lags: object) -> int:
    if (
        isinstance(lags, bool)
        or not isinstance(lags, int | np.integer)
        or not 0 <= lags <= MAX_LAGS
    ):
        raise ValueError(f"lags must be an integer from 0 to {MAX_LAGS:,}, not {lags!r}.")
    return int(lags)
