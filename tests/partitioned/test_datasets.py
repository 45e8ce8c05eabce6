"""A streamed fit equals the fit in memory."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from assertions import assert_allclose
from partitioned_data import add_ill_conditioned_groups, assert_same_fit, make_irregular_frame

import jaxreg
from jaxreg.partitioned import summaries
from jaxreg.partitioned.dataset import DatasetPartitions
from jaxreg.runtime import tuning

FRAME = make_irregular_frame()


@pytest.fixture(autouse=True)
def small_partitions(monkeypatch):
    monkeypatch.setattr(tuning, "get_partition_row_count", lambda columns: 200)


@pytest.fixture
def write_dataset(tmp_path):
    def write(frame, files=4):
        for i, rows in enumerate(np.array_split(np.arange(len(frame)), files)):
            frame.iloc[rows].to_parquet(tmp_path / f"part{i}.parquet", index=False)
        return ds.dataset(tmp_path)

    return write


@pytest.fixture
def recorded_passes(monkeypatch):
    columns_per_pass, map_reduce = [], DatasetPartitions.map_reduce
    monkeypatch.setattr(
        DatasetPartitions,
        "map_reduce",
        lambda self, *a: columns_per_pass.append(self.columns) or map_reduce(self, *a),
    )
    return columns_per_pass


@pytest.mark.parametrize("effects", ["", " | firm", " | firm + state^k"])
@pytest.mark.parametrize(
    "options",
    [
        {"vcov": "iid"},
        {"weights": "w"},
        {"by": "g", "vcov": "HC1"},
        {"by": "g", "weights": "w", "cluster": "state"},
        {"cluster": "year"},
        {"by": "g", "weights": "w", "cluster": "state", "vcov": "CR3"},
        {"by": ["g", "k"], "cluster": ["firm", "year"]},
    ],
    ids=str,
)
def test_each_option_equals_in_memory_fit(write_dataset, effects, options):
    assert_same_fit(jaxreg.ols, f"y ~ x + z{effects}", write_dataset(FRAME), FRAME, **options)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ c + x",
        "log(y) ~ center(x) * scale(z)",
        "y ~ poly(t, 3)",
        "y ~ poly(k, degree=3)",
        "y ~ bs(x, df=5)",
        "y ~ bs(k, df=5, degree=2)",
        "y ~ bs(x, df=4, lower_bound=0, extrapolation='na') + C(k > 2)",
        "y ~ center(log(scale(x) + 1)) + c",
        "y ~ 0 + x + z + I(c == 'a')",
        "y ~ 0 + I(k == 0) + I(k > 0) + x",
        "y ~ t + z",
        "y ~ x + I(2 * x)",
        "y ~ t + I(1e6 + state) | firm",
        "y ~ 1 | state^year",
        "y ~ t + I(1e6 + state) | firm + year + k",
    ],
)
def test_transforms_are_fitted_on_all_partitions(write_dataset, formula, monkeypatch):
    monkeypatch.setattr(summaries, "_SKETCH_POINTS", 16)
    assert_same_fit(jaxreg.ols, formula, write_dataset(FRAME), FRAME)


@pytest.mark.parametrize("options", [{}, {"cluster": "year"}], ids=str)
def test_ill_conditioned_groups_equal_in_memory_fit(write_dataset, options):
    frame = add_ill_conditioned_groups(FRAME)
    fit = assert_same_fit(jaxreg.ols, "y ~ x + z", write_dataset(frame), frame, by="g", **options)
    assert {"ok", "no_data", "rank_deficient", "perfect_fit", "too_few_rows"} == set(fit.status)


@pytest.mark.parametrize(
    ("formula", "options", "count"),
    [
        ("y ~ x + z", {"vcov": "iid", "by": "g"}, 1),
        ("y ~ x + z", {"by": "g"}, 2),
        ("y ~ x + z", {"cluster": ["firm", "year"]}, 2),
        ("y ~ center(x) + c", {"vcov": "iid"}, 2),
        ("y ~ x + z | firm", {}, 3),
    ],
)
def test_reads_only_required_passes_and_columns(
    write_dataset, recorded_passes, formula, options, count
):
    jaxreg.ols(formula, write_dataset(FRAME), **options)
    assert len(recorded_passes) == count
    assert "unused" not in recorded_passes[0]


def test_ill_conditioned_groups_take_one_more_pass(write_dataset, recorded_passes):
    with pytest.warns(jaxreg.JaxregWarning):
        jaxreg.ols("y ~ x + z", write_dataset(add_ill_conditioned_groups(FRAME)), by="g")
    assert len(recorded_passes) == 3


def test_declared_levels_keep_their_order(write_dataset):
    frame = FRAME.dropna().astype({"c": pd.CategoricalDtype(list("dcbaz"))})
    frame["g"] = pd.Categorical(frame.g, ["west", "east", "south", "north"])
    assert_same_fit(jaxreg.ols, "y ~ c + x", write_dataset(frame), frame, by="g")


def test_partitioned_filtered_and_in_memory_datasets_are_supported(tmp_path):
    frame = FRAME.dropna().sort_values("g")
    table = pa.Table.from_pandas(frame, preserve_index=False)
    ds.write_dataset(
        table, tmp_path, format="parquet", partitioning=["g"], partitioning_flavor="hive"
    )
    filtered = ds.dataset(tmp_path, partitioning="hive").filter(ds.field("year") > 1996)
    assert_same_fit(jaxreg.ols, "y ~ x + z", filtered, frame[frame.year > 1996], by="g")
    assert_same_fit(jaxreg.ols, "y ~ x + z", ds.dataset(table), frame)


def test_rowless_fit_supports_prediction_and_tests(write_dataset):
    fit, in_memory_fit = (
        jaxreg.ols("y ~ x * z | firm", data, by="g") for data in (write_dataset(FRAME), FRAME)
    )
    fit = pickle.loads(pickle.dumps(fit))
    assert isinstance(fit.tidy(), pa.Table)
    for function in (
        lambda fit: jaxreg.mean_group(fit).tidy(),
        lambda fit: jaxreg.wald(fit, "x = 2").tidy(),
        lambda fit: jaxreg.fixed_effects(fit)["firm"],
        lambda fit: jaxreg.avg_slopes(fit, newdata=FRAME.dropna().query("w > 0")),
    ):
        actual, expected = (pa.table(function(item)) for item in (fit, in_memory_fit))
        for name in {"estimate", "statistic"} & set(actual.column_names):
            assert_allclose(actual[name], expected[name], 1e-8)


@pytest.mark.parametrize(
    "function", [jaxreg.influence, jaxreg.anova, jaxreg.avg_slopes, lambda fit: fit.residuals]
)
def test_rowless_fit_rejects_row_statistics(write_dataset, function):
    fit = jaxreg.ols("y ~ x * z | firm", write_dataset(FRAME), by="g")
    fit = pickle.loads(pickle.dumps(fit))
    with pytest.raises(ValueError, match="needs the rows"):
        function(fit)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-500]),
        lambda path: path.write_bytes(b"PAR1" + b"\xff" * 2000 + path.read_bytes()[2004:]),
        lambda path: FRAME.drop(columns="x").to_parquet(path),
        lambda path: FRAME.assign(x="1.5").to_parquet(path),
        lambda path: FRAME.assign(x="text").to_parquet(path),
        lambda path: FRAME.assign(k=0.5).to_parquet(path),
    ],
)
def test_error_names_the_corrupt_file(write_dataset, tmp_path, damage):
    dataset = write_dataset(FRAME)
    damage(tmp_path / "part2.parquet")
    with pytest.raises(ValueError, match=r"file \S*part2\.parquet"):
        jaxreg.ols("y ~ x + k", dataset)


def test_narrower_types_in_a_later_file_are_promoted(write_dataset, tmp_path):
    dataset = write_dataset(FRAME, 1)
    second_part = FRAME.assign(z=FRAME.k, k=FRAME.k.astype("int8"))
    pq.write_table(pa.Table.from_pandas(second_part), tmp_path / "part1.parquet")
    dataset = ds.dataset(tmp_path, dataset.schema)
    assert_same_fit(jaxreg.ols, "y ~ z + k", dataset, pd.concat([FRAME, second_part]))


def test_dataset_changed_between_passes_raises(write_dataset, monkeypatch):
    dataset, map_reduce = (
        write_dataset(FRAME).filter(ds.field("k") >= 0),
        DatasetPartitions.map_reduce,
    )

    def reduce_then_change(self, *args):
        result = map_reduce(self, *args)
        object.__setattr__(self, "dataset", self.dataset.filter(ds.field("k") > 0))
        return result

    monkeypatch.setattr(DatasetPartitions, "map_reduce", reduce_then_change)
    with pytest.raises(ValueError, match="changed between"):
        jaxreg.ols("y ~ x + z", dataset)


def test_unsupported_options_raise(write_dataset):
    dataset = write_dataset(FRAME.assign(number=FRAME.k.astype(str), nothing=np.nan))
    for message, call in {
        "varying slopes": lambda: jaxreg.ols("y ~ x | firm[year]", dataset),
        "Newey-West": lambda: jaxreg.ols("y ~ x", dataset, vcov="NW"),
        "no column 'xx'": lambda: jaxreg.ols("y ~ xx", dataset),
        "stored as text": lambda: jaxreg.ols("y ~ number", dataset),
        "No rows are left": lambda: jaxreg.ols("y ~ nothing", dataset, by="g"),
        "no rows": lambda: jaxreg.ols("y ~ x", dataset.filter(ds.field("k") > 9), by="g"),
        "nls cannot stream": lambda: jaxreg.nls("y ~ a * x", dataset, ["a"], by="g"),
        "quantreg cannot stream": lambda: jaxreg.quantreg("y ~ x", dataset),
        "Only ols takes": lambda: jaxreg.cef("y ~ x", dataset),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_per_file_categories_are_merged(tmp_path):
    """Each file's codes fit in a byte, and all of them together do not."""
    frame = FRAME.assign(unit=[f"u{row // 10:03}" for row in range(len(FRAME))])
    for number, part in frame.groupby(frame.index // 500):
        part.astype({"unit": "category"}).to_parquet(tmp_path / f"{number}.parquet")
    for data in (ds.dataset(tmp_path), ds.dataset(tmp_path).to_table()):
        assert_same_fit(jaxreg.ols, "y ~ x | unit", data, frame, cluster="unit")
        assert_same_fit(jaxreg.ols, "y ~ 1", data, frame, by="unit")


def test_null_partition_directory_gives_missing_keys(tmp_path):
    pq.write_to_dataset(pa.Table.from_pandas(FRAME), tmp_path, partition_cols=["g"])
    data = ds.dataset(tmp_path, partitioning=ds.HivePartitioning.discover(infer_dictionary=True))
    assert_same_fit(jaxreg.ols, "y ~ x", data, FRAME, by="g")


def test_partition_column_has_its_plain_type(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["year"])
    partitioning = ds.HivePartitioning.discover(infer_dictionary=True)
    assert_same_fit(jaxreg.ols, "y ~ year", ds.dataset(tmp_path, partitioning=partitioning), FRAME)


def test_csv_is_read_with_the_given_schema(tmp_path):
    FRAME.to_csv(tmp_path / "data.csv", index=False)
    schema = pa.schema({"y": pa.float64(), "year": pa.int16(), "k": pa.string(), "g": pa.string()})
    dataset = ds.dataset(tmp_path, schema, format="csv")
    assert_same_fit(jaxreg.ols, "y ~ year + C(k)", dataset, FRAME.astype({"k": str}), by="g")


def test_page_checksums_are_verified(tmp_path, rng):
    path, x = tmp_path / "damaged.parquet", rng.uniform(1, 4, 10_000)
    pq.write_table(pa.table({"x": x, "y": np.sin(x)}), path, write_page_checksum=True)
    with path.open("r+b") as file:
        file.seek(20_000)
        file.write(bytes(4096))
    with pytest.raises(ValueError, match=r"damaged\.parquet"):
        jaxreg.ols("y ~ x", ds.dataset(path))


@pytest.mark.parametrize("option", ["by", "cluster"])
def test_key_variants_in_different_files_are_found(write_dataset, option):
    def fit(last_key):
        frame = FRAME.assign(key=np.repeat(["a", "b", "c", last_key], len(FRAME) // 4))
        return jaxreg.ols("y ~ x", write_dataset(frame), **{option: "key"})

    with pytest.raises(ValueError, match="'a' and 'a '"):
        fit("a ")
    with pytest.warns(jaxreg.JaxregWarning, match="letter case"):
        fit("A")


@pytest.mark.parametrize("effects", ["", " | firm", " | year"])
def test_term_of_one_cluster_has_no_error(write_dataset, effects):
    frame = FRAME.assign(x=1.0 * (FRAME.state == 3) * (FRAME.year > 1999))
    fit = assert_same_fit(
        jaxreg.ols, f"y ~ x + z{effects}", write_dataset(frame), frame, cluster="state"
    )
    assert np.isnan(fit.se[-2:]).tolist() == [True, False]


def test_jackknife_with_effects_that_span_clusters_is_refused(write_dataset):
    with pytest.raises(ValueError, match="nested in the clusters"):
        jaxreg.ols("y ~ x | year", write_dataset(FRAME), cluster="state", vcov="CR3")
