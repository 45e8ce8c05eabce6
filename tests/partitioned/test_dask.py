"""A fit on a Dask DataFrame equals the fit in memory, even if a worker dies."""

import os
import signal

import numpy as np
import pandas as pd
import pytest
from assertions import assert_allclose
from partitioned_data import add_ill_conditioned_groups, assert_same_fit, make_irregular_frame

import jaxreg

dd = pytest.importorskip("dask.dataframe")
ITERATIVE = 1e-7  # the shuffle reorders rows, and a solver stops near 1e-9 of the residual norm
FRAME = add_ill_conditioned_groups(make_irregular_frame())


def to_dask(frame=FRAME, partitions=11):
    return dd.from_pandas(frame, npartitions=partitions)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ c + scale(x)", {"weights": "w"}),
        ("y ~ x + z | firm", {"cluster": ["state", "year"]}),
        ("y ~ x + I(2 * x)", {}),
        ("y ~ c + scale(x)", {"by": "g", "weights": "w"}),
        ("y ~ x + z", {"by": ["g", "k"], "cluster": "year"}),
        ("y ~ x + z | firm + year", {"by": "g"}),
    ],
    ids=str,
)
def test_ols_equals_in_memory_fit(formula, options):
    fit = assert_same_fit(jaxreg.ols, formula, to_dask(), FRAME, **options)
    assert isinstance(fit.tidy(), pd.DataFrame)


def test_date_keys_work_with_more_partitions_than_groups():
    frame = FRAME.assign(day=pd.to_datetime(FRAME.k, unit="D"))
    assert_same_fit(jaxreg.ols, "y ~ x", to_dask(frame), frame, by="day")


@pytest.mark.parametrize("effects", ["", " | year"])
def test_nls_equals_in_memory_fit(effects):
    frame = FRAME[~FRAME.g.isin(["one row", "collinear", "exact"])]
    frame = frame.assign(y=0.1 * frame.y + 3 * np.exp(-frame.z) + frame.x)
    formula = f"y ~ a * exp(-b * z) + d * center(x){effects}"
    assert_same_fit(
        jaxreg.nls, formula, to_dask(frame), frame, ITERATIVE, params=["a", "b", "d"], by="g"
    )


@pytest.mark.parametrize("q", [0.3, [0.3, 0.6]], ids=str)
def test_quantreg_equals_in_memory_fit(q):
    assert_same_fit(jaxreg.quantreg, "y ~ scale(x) + z", to_dask(), FRAME, q=q, by="g")


@pytest.mark.parametrize("effects", ["", "| year"])
def test_iv_and_glm_equal_in_memory_fits(effects):
    frame = FRAME[~FRAME.g.isin(["one row", "collinear", "exact"])]
    frame = frame.assign(count=np.exp(np.tanh(frame.y)).round(), e=frame.x + np.sin(frame.y) / 9)
    assert_same_fit(jaxreg.iv, f"y ~ z {effects} | e ~ x", to_dask(frame), frame, by="g")
    assert_same_fit(
        jaxreg.glm, f"count ~ x {effects}", to_dask(frame), frame, ITERATIVE, by="g", offset="z"
    )


def test_dask_column_types_are_supported():
    frame = FRAME.dropna()
    unknown = to_dask(frame).astype({"c": "category", "g": "category"})
    assert_same_fit(jaxreg.ols, "y ~ c + x", unknown, frame, by="g")
    assert_same_fit(jaxreg.ols, "y ~ c + x", unknown[unknown.x > 4], frame[frame.x > 4])
    with pytest.importorskip("dask").config.set({"dataframe.convert-string": False}):
        frame = frame.astype({"c": object, "x": object})
        assert_same_fit(jaxreg.ols, "y ~ c + x", to_dask(frame), frame)


def test_unsupported_options_raise():
    for message, call in {
        "nls on a Dask DataFrame needs by=": lambda: jaxreg.nls("y ~ a * x", to_dask(), ["a"]),
        "quantreg on a Dask DataFrame needs by=": lambda: jaxreg.quantreg("y ~ x", to_dask()),
        "one number": lambda: jaxreg.nls("y ~ a * x", to_dask(), start={"a": [1, 2]}, by="g"),
        "a Dask DataFrame; load": lambda: jaxreg.rolling_ols("y ~ x", to_dask(), window=9),
        "No rows are left": lambda: jaxreg.ols("y ~ x", to_dask(FRAME.assign(x=np.nan)), by="g"),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize(("by", "reader"), [(None, "arrow"), ("g", "fsspec")])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-500]),
        lambda path: FRAME.drop(columns="x").to_parquet(path, index=False),
        lambda path: FRAME.assign(x="text").to_parquet(path, index=False),
    ],
)
def test_error_names_the_corrupt_file(tmp_path, damage, by, reader):
    for i in range(3):
        FRAME.to_parquet(tmp_path / f"part{i}.parquet", index=False)
    damage(tmp_path / "part2.parquet")
    with pytest.raises(ValueError, match=r"part2\.parquet"):
        jaxreg.ols("y ~ x + z", dd.read_parquet(str(tmp_path), filesystem=reader), by=by)


def test_parquet_types_promoted_by_dask_are_supported(tmp_path):
    frame = FRAME.dropna().sort_values("g", kind="stable")
    frame[:700].to_parquet(tmp_path, partition_cols=["g"], basename_template="a{i}.parquet")
    second_part = frame[700:].astype({"k": float})
    second_part.to_parquet(tmp_path, partition_cols=["g"], basename_template="b{i}.parquet")
    (tmp_path / "notes.txt").write_text("not data")
    assert_same_fit(jaxreg.ols, "y ~ x + k", dd.read_parquet(tmp_path), frame, by="g")


def test_worker_killed_in_mid_run_changes_nothing(tmp_path):
    distributed = pytest.importorskip("distributed")
    frame = make_irregular_frame()

    def make_kill_once_function(marker):
        def function(z):
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return z
            return os.kill(os.getpid(), signal.SIGKILL)

        return function

    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", **options) as cluster,
        distributed.Client(cluster),
    ):
        for by in ("g", None):
            marker = tmp_path / f"killed by {by}"
            fit = jaxreg.ols(
                "y ~ x + f(z)",
                to_dask(frame),
                by=by,
                functions={"f": make_kill_once_function(marker)},
            )
            expected = jaxreg.ols("y ~ x + z", frame, by=by)
            assert marker.exists()
            assert_allclose([fit.coef, fit.se], [expected.coef, expected.se], 1e-9)


@pytest.mark.parametrize("filesystem", ["fsspec", "arrow"])
def test_partition_column_has_its_plain_type(tmp_path, filesystem):
    frame = make_irregular_frame().dropna()
    frame.to_parquet(tmp_path, partition_cols=["year", "g"])
    fit = jaxreg.ols("y ~ year + g", dd.read_parquet(tmp_path, filesystem=filesystem))
    expected = jaxreg.ols("y ~ year + g", frame)
    assert fit.terms == expected.terms
    assert_allclose(fit.coef, expected.coef)


@pytest.mark.parametrize(
    "filters", [[("k", "<", 5)], [[("k", "in", [0, 1])], [("k", "==", 2), ("z", ">", 2)]]]
)
def test_filtered_out_files_are_not_checked(tmp_path, filters):
    FRAME.to_parquet(tmp_path, partition_cols=["k"])
    FRAME[["y"]].assign(k=9).to_parquet(tmp_path, partition_cols=["k"])
    frame = dd.read_parquet(tmp_path, filters=filters)
    assert_allclose(jaxreg.ols("y ~ z", frame).coef, jaxreg.ols("y ~ z", frame.compute()).coef)


def test_intervals_are_keys_with_a_distributed_client():
    distributed = pytest.importorskip("distributed")
    frame = FRAME.assign(band=pd.cut(FRAME.z, 3))
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None):
        assert_same_fit(jaxreg.ols, "y ~ x", to_dask(frame), frame, by="band")


def test_key_in_the_index_gets_a_hint():
    with pytest.raises(ValueError, match="reset_index"):
        jaxreg.ols("y ~ x", to_dask(FRAME.set_index("firm")), by="firm")


def test_group_of_a_fit_without_rows_predicts():
    frame = FRAME.dropna()
    fit, expected = (
        jaxreg.ols("y ~ x | year", data, by="k")[0] for data in (to_dask(frame), frame)
    )
    rows = frame[frame.k == 0].head(3)
    with pytest.warns(jaxreg.JaxregWarning, match="needs the fitted rows"):
        table = jaxreg.predictions(fit, rows)
    assert_allclose(table.estimate, expected.predict(rows))
    assert table.std_error.isna().all()
