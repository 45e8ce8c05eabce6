"""The manual's table of options and inputs says what each estimator does."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pytest
from locations import ROOT

import jaxreg

# estimator -> a formula, with a slot for fixed effects and `{x}` for a regressor; other arguments
MODELS = {
    "ols": ("y ~ {x} {effects}", {}),
    "iv": ("y ~ {x} {effects} | z ~ u", {}),
    "glm": ("w ~ {x} {effects}", {}),
    "nls": ("y ~ a * {x} + b * z {effects}", {"params": ["a", "b"]}),
    "quantreg": ("y ~ {x} {effects}", {}),
    "ridge": ("y ~ {x} {effects}", {}),
    "rolling_ols": ("y ~ {x} {effects}", {}),
    "cef": ("y ~ {x} {effects}", {}),
}


def to_dask(data):
    return pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=2)


FEATURES = {
    "`by=`": lambda fit: fit(by="d"),
    "`weights=`": lambda fit: fit(weights="w"),
    "`vcov=`, iid and HC0 to HC3": lambda fit: fit(vcov="HC2"),
    "`cluster=`": lambda fit: fit(cluster="firm"),
    '`vcov="CR3"`': lambda fit: fit(cluster="firm", vcov="CR3"),
    '`vcov="NW"`': lambda fit: fit(vcov="NW"),
    "Fixed effects": lambda fit: fit(effects="| c"),
    "Varying slopes": lambda fit: fit(effects="| c[year]"),
    "`panel=`, with `lag`": lambda fit: fit(x="lag(x, 1)", panel=("unit", "time")),
    "`outcomes=`": lambda fit: fit(outcomes=["y", "w"]),
    "A PyArrow dataset": lambda fit: fit(convert=lambda data: ds.dataset(pa.table(data))),
    "Dask, with `by=`": lambda fit: fit(convert=to_dask, by="d"),
    "Dask, without `by=`": lambda fit: fit(convert=to_dask),
    "`fit[key]`": lambda fit: fit(by="d")["u"],
    "`predictions`": lambda fit: jaxreg.predictions(fit()),
    "`avg_slopes`": lambda fit: jaxreg.avg_slopes(fit(), "x"),
    "`wald`": lambda fit: jaxreg.wald(model := fit(), f"`{model.terms[-1]}` = 0"),
    "`bootstrap`": lambda fit: jaxreg.bootstrap(fit(), 9),
    "`shrink`": lambda fit: jaxreg.shrink(fit(by="unit")),
    "`influence`": lambda fit: jaxreg.influence(fit()),
}


def is_supported(estimator, feature, data):
    def fit(x="x", effects="", convert=lambda data: data, **options):
        formula, arguments = MODELS[estimator]
        formula = formula.format(x=x, effects=effects)
        formula = formula[1:] if "outcomes" in options else formula
        return getattr(jaxreg, estimator)(formula, convert(data), **arguments, **options)

    try:
        FEATURES[feature](fit)
    except (TypeError, ValueError):
        return False
    return True


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")
def test_row_matches_the_estimators(data, rng, feature):
    data["u"] = data.z + rng.normal(0, 0.1, len(data))
    data["time"], data["unit"] = np.divmod(np.arange(len(data)), 8)
    page = (ROOT / "docs/support.md").read_text("utf-8")
    assert f"| | {' | '.join(f'`{name}`' for name in MODELS)} |" in page
    cells = ("yes" if is_supported(name, feature, data) else "no" for name in MODELS)
    actual = f"| {feature} | {' | '.join(cells)} |"
    assert re.findall(rf"^\| {re.escape(feature)} \|.*", page, re.M) == [actual]
