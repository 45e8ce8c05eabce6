"""`arrays.ols`: values, shapes, precision and statuses, through each way of calling it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose, assert_array_equal
from oracles import COVARIANCE_KINDS, add_intercept, fit_statsmodels, make_problems, solve_exactly

import jaxreg
from jaxreg import Status, arrays

quiet = pytest.mark.filterwarnings("ignore::jaxreg.JaxregWarning")


def run_compiled(X, y, *, vcov=None, num_groups=None, **per_row):
    with jax.enable_x64(True):
        fit = jax.jit(lambda X, y, rest: arrays.ols(X, y, vcov=vcov, num_groups=num_groups, **rest))
        return jax.tree.map(np.asarray, fit(X, y, per_row))


@pytest.fixture(params=[arrays.ols, run_compiled], ids=["numpy", "jit"])
def ols(request):
    return request.param


def assert_matches_statsmodels(fit, index, expected):
    assert fit.status[index] == Status.OK
    assert_allclose(fit.coef[index], expected.params, rtol=1e-9)
    assert_allclose(fit.rss[index], expected.ssr, rtol=1e-9)
    assert_allclose(fit.se[index], expected.bse, rtol=1e-9)
    assert_allclose(fit.vcov[index], expected.cov_params(), rtol=1e-8, atol=1e-14)


@pytest.mark.parametrize("vcov", COVARIANCE_KINDS)
def test_dense_batch_equals_statsmodels(rng, vcov):
    X, y = make_problems(rng, 2, 3, 31, 3)
    w = rng.uniform(0.1, 2, y.shape)
    fit = arrays.ols(X, y, weights=w, vcov=vcov.lower())
    for index in np.ndindex(2, 3):
        assert_matches_statsmodels(fit, index, fit_statsmodels(X[index], y[index], vcov, w[index]))


@pytest.mark.parametrize(
    "shape",
    [(3, 20, 1), (3, 40, 7), (3, 40, 9), (3, 60, 14), (2, 300, 70), (2, 1500, 3), (30_001, 9, 3)],
    ids=str,
)
def test_each_reduction_form_equals_statsmodels(ols, rng, shape):
    X, y = make_problems(rng, *shape)
    fit = ols(X, y, vcov="HC3")
    for index in (0, shape[0] // 2, -1):
        assert_matches_statsmodels(fit, index, fit_statsmodels(X[index], y[index]))


@pytest.mark.parametrize(
    ("x_batch", "y_batch", "w_batch"),
    [((), (4,), ()), ((3, 1), (3, 4), (3, 1)), ((1, 3), (4, 1), ()), ((), (), (5,)), ((), (), ())],
    ids=str,
)
def test_leading_axes_broadcast(ols, rng, x_batch, y_batch, w_batch):
    X, _ = make_problems(rng, *x_batch, 25, 3)
    y, w = rng.normal(size=(*y_batch, 25)), rng.uniform(0.5, 2, (*w_batch, 25))
    fit = ols(X, y, weights=w, vcov="HC2")
    batch = np.broadcast_shapes(x_batch, y_batch, w_batch)
    assert fit.rank.shape == fit.status.shape == batch
    X, y, w = (
        np.broadcast_to(X, (*batch, 25, 3)),
        *(np.broadcast_to(a, (*batch, 25)) for a in (y, w)),
    )
    for index in np.ndindex(batch):
        assert_matches_statsmodels(fit, index, fit_statsmodels(X[index], y[index], "HC2", w[index]))


@quiet
def test_ragged_groups_equal_the_loop(ols, rng):
    sizes = [7, 0, 33, 1, 300_000, 64, *rng.integers(5, 40, 3000)]
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, y = make_problems(rng, len(groups), 3)
    fit = ols(X, y, groups=groups, num_groups=len(sizes) + 1, vcov="HC3")
    assert_array_equal(
        fit.status[[1, 3, -1]], [Status.NO_DATA, Status.TOO_FEW_ROWS, Status.NO_DATA]
    )
    for g in (0, 2, 4, 5, 1500, len(sizes) - 1):
        assert_matches_statsmodels(fit, g, fit_statsmodels(X[groups == g], y[groups == g]))


def test_groups_support_several_outcomes(ols, rng):
    X, _ = make_problems(rng, 90, 3)
    y, groups = rng.normal(size=(2, 90)), np.arange(90, dtype=np.uint8) % 3
    fit = ols(X, y, groups=groups, num_groups=3, vcov="HC1")
    for j, g in np.ndindex(2, 3):
        assert_matches_statsmodels(
            fit, (j, g), fit_statsmodels(X[groups == g], y[j, groups == g], "HC1")
        )


@pytest.mark.parametrize("ways", [1, 2])
def test_clustered_errors_in_groups_and_batches_equal_statsmodels(ols, rng, ways):
    X, y = make_problems(rng, 2, 400, 3)
    groups, w = rng.integers(2, size=400), rng.uniform(0.5, 2, 400)
    ids = rng.integers(20, size=(400, ways))
    w[ids[:, 0] == 0] = 0  # a cluster without weight does not count
    cluster = tuple((ids.T - 3) * 2**33)
    fit = ols(
        X, y, weights=w, groups=groups, num_groups=2, cluster=cluster if ways == 2 else cluster[0]
    )
    for b, g in np.ndindex(2, 2):
        rows = (groups == g) & (w > 0)
        expected = fit_statsmodels(
            X[b, rows], y[b, rows], weights=w[rows], cluster=ids[rows].squeeze()
        )
        assert_matches_statsmodels(fit, (b, g), expected)


@quiet
def test_invalid_problem_gets_status_and_does_not_affect_batch(ols, rng):
    X, y = make_problems(rng, 9, 12, 3)
    w = np.ones((9, 12))
    clean = ols(X, y, weights=w, vcov="HC3")
    X[1, :, 2] = 2 * X[1, :, 1]
    X[2, 5, 1] = np.nan
    y[3] = X[3] @ [0.1, 0.2, 0.3]
    w[4] = 0
    w[5, 3:] = 0
    X[6, :, 2] = np.arange(12) == 4
    X[7, :, 1] *= 1e200
    fit = ols(X, y, weights=w, vcov="HC3")
    assert [Status(code).label for code in fit.status] == [
        "ok", "rank_deficient", "invalid_data", "perfect_fit", "no_data", "no_residual_df",
        "leverage_one", "invalid_data", "ok",
    ]  # fmt: skip
    assert_array_equal(fit.coef[[0, 8]], clean.coef[[0, 8]])
    assert_array_equal(fit.se[[0, 8]], clean.se[[0, 8]])
    assert np.isnan(fit.coef[[2, 4, 7]]).all()
    reduced_fit = fit_statsmodels(X[1, :, :2], y[1])
    assert_allclose(fit.coef[1], [reduced_fit.params[0], np.nan, np.nan], equal_nan=True)
    assert_allclose(fit.se[1], [reduced_fit.bse[0], np.nan, np.nan], equal_nan=True)
    assert_allclose(fit.coef[3], [0.1, 0.2, 0.3], rtol=1e-14)
    assert_allclose(fit.coef[5], np.linalg.solve(X[5, :3], y[5, :3]))


def test_zero_weight_rows_are_ignored(ols, rng):
    X, y = make_problems(rng, 2, 30, 3)
    w = np.tile(np.arange(30) >= 10, (2, 1)).astype(float)
    X[0, :10], y[0, :10], X[1, :10, 1:] = np.nan, np.inf, 1e30
    fit = ols(X, y, weights=w, vcov="HC1")
    for b in range(2):
        assert_matches_statsmodels(fit, b, fit_statsmodels(X[b, 10:], y[b, 10:], "HC1"))


@quiet
def test_nan_outcome_does_not_affect_shared_design(ols, rng):
    X, _ = make_problems(rng, 25, 3)
    y = rng.normal(size=(4, 25))
    y[1, 0], y[2] = np.nan, 5
    fit = ols(X, y, weights=np.ones(25), vcov="HC2")
    assert_array_equal(fit.status, [0, Status.INVALID_DATA, Status.PERFECT_FIT, 0])
    assert_matches_statsmodels(fit, 3, fit_statsmodels(X, y[3], "HC2"))


def test_negative_weight_raises(rng):
    X, y = make_problems(rng, 9, 12, 3)
    w = np.ones((9, 12))
    w[1, 7] = -1e-3
    with pytest.raises(ValueError, match="negative"):
        arrays.ols(X, y, weights=w)


def test_negative_weight_under_jit_gives_a_status(rng):
    X, y = make_problems(rng, 9, 12, 3)
    w = np.ones((9, 12))
    w[1, 7] = -1e-3
    fit = run_compiled(X, y, weights=w, vcov="HC3")
    assert_array_equal(fit.status[:3], [0, Status.INVALID_DATA, 0])
    assert np.isnan(fit.coef[1]).all()


@quiet
@pytest.mark.parametrize("k", [5, 60])
def test_collinearity_is_detected_in_any_units(rng, k):
    """Rank and identification follow from how the columns were made, whatever their scale."""
    count, n = 40, 3 * k
    X, y = make_problems(rng, count, n, k)
    involved = np.zeros((count, k), bool)
    for b in range(count):
        derived, *sources = rng.choice(k, rng.integers(2, 5), replace=False)
        X[b, :, derived] = X[b][:, sources] @ rng.uniform(0.5, 2, len(sources))
        involved[b, [derived, *sources]] = True
    units = 10.0 ** rng.uniform(-12, 12, (count, 1, k))
    fit = arrays.ols(X * units, y, vcov="iid")
    assert_array_equal(fit.rank, k - 1)
    for b in range(count):
        expected = np.where(involved[b], np.nan, np.linalg.lstsq(X[b], y[b], rcond=1e-10)[0])
        assert_allclose(fit.coef[b] * units[b, 0], expected, rtol=1e-8, equal_nan=True)


def test_near_collinearity_is_solved_as_in_exact_arithmetic(rng):
    X, y = make_problems(rng, 11, 20, 3)
    X[..., 2] = X[..., 1] + 10.0 ** -np.arange(1, 12)[:, None] * X[..., 2]
    X[..., 1:] += 3
    fit = arrays.ols(X, y)
    assert_allclose(fit.coef, list(map(solve_exactly, X, y)), rtol=1e-9)


def test_numpy_is_float64_whatever_the_flag_even_beneath_jit(rng):
    X, y = make_problems(rng, 2, 3, 31, 3)
    X, y, seen = X.astype(np.float32), y.astype(np.float32), []
    jax.jit(lambda: seen.append(arrays.ols(X, y)))()
    assert not jax.config.jax_enable_x64
    assert type(seen[0].coef) is np.ndarray
    assert_allclose(seen[0].coef[1, 2], solve_exactly(X[1, 2], y[1, 2]), rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_jax_arrays_keep_their_dtype(x64, rng, dtype, wrap):
    X, y = make_problems(rng, 4, 20, 3)
    with jax.numpy_dtype_promotion("standard"):
        fit = wrap(lambda X: arrays.ols(X, y, vcov="HC1"))(jnp.asarray(X, dtype))
    assert isinstance(fit.coef, jax.Array)
    assert fit.coef.dtype == fit.se.dtype == fit.rss.dtype == dtype
    assert_allclose(
        fit.se[0], fit_statsmodels(X[0], y[0], "HC1").bse, rtol=300 * np.finfo(dtype).eps
    )


@pytest.mark.parametrize("n", [30, 200_000])
@pytest.mark.parametrize("columns", [[0, 1], [1, 0], [0, 1, 2]], ids=str)
def test_float32_calendar_years_are_right_or_flagged(rng, n, columns):
    year = rng.integers(1990, 2021, n)
    X = add_intercept(year, year**2)[:, columns].astype(np.float32)
    y = (0.02 * (year - 2000) + 0.01 * (year - 2000) ** 2 + rng.normal(size=n)).astype(np.float32)
    fit = jax.jit(arrays.ols)(X, y)
    assert fit.status == Status.OK or len(columns) == 3
    if fit.status == Status.OK:
        assert_allclose(fit.coef, arrays.ols(X, y).coef, rtol=2e-4)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": np.ones((10, 1))}, ValueError, r"y has shape \(10, 1\)"),
        ({"X": np.ones(10)}, ValueError, r"X\[:, None\]"),
        ({"X": np.ones((2, 10, 2)), "y": np.ones((3, 10))}, ValueError, "do not broadcast"),
        ({"X": np.ones((0, 2)), "y": np.ones(0)}, ValueError, "nothing to fit"),
        ({"y": np.ones(10) * 1j}, TypeError, "real numbers"),
        ({"y": np.ma.masked_less(np.arange(10.0), 2)}, TypeError, "masked"),
        ({"groups": np.ones(10)}, TypeError, "integer ids"),
        ({"groups": np.arange(10), "num_groups": 5}, ValueError, "the id 9"),
        ({"groups": -np.arange(10)}, ValueError, "the id -9"),
        ({"vcov": "HC4"}, ValueError, "one of iid"),
        ({"vcov": "iid", "cluster": np.arange(10)}, ValueError, "conflicts"),
    ],
)
def test_invalid_arguments_raise(change, error, message):
    with pytest.raises(error, match=message):
        arrays.ols(**{"X": np.ones((10, 2)), "y": np.ones(10)} | change)


def test_jax_ids_leave_numpy_data_in_float64(rng):
    X, y = make_problems(rng, 60, 3)
    fit = arrays.ols(X, y + 1e7, cluster=jnp.arange(60) % 5)
    assert_allclose(fit.se, fit_statsmodels(X, y, cluster=np.arange(60) % 5).bse, rtol=1e-6)


def test_traced_groups_require_num_groups():
    with pytest.raises(ValueError, match="num_groups"):
        run_compiled(np.ones((4, 1)), np.ones(4), groups=np.arange(4))


def test_numpy_calls_warn_once(rng):
    X, y = make_problems(rng, 4, 20, 3)
    X[1:3, :, 2] = 0
    with pytest.warns(jaxreg.JaxregWarning, match="2 of 4 problems") as caught:
        arrays.ols(X, y)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.usefixtures("each_execution")
def test_huge_row_of_zero_weight_does_not_affect_several_outcomes(rng):
    X, Y, weights = rng.normal(size=(30, 3)), rng.normal(size=(5, 30)), np.sign(np.arange(30.0))
    expected = arrays.ols(X[1:], Y[:, 1:], vcov="HC3")
    X[0] = Y[:, 0] = 1e300
    assert_allclose(arrays.ols(X, Y, weights=weights, vcov="HC3").se, expected.se, 1e-9)
