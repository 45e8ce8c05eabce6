"""How the manual and the README present the workloads."""

HEADLINES = {
    "ragged-sorted": "20,000 ragged groups in 2M rows",
    "single-large": "One regression of 2M rows",
    "panel": "The same with two sets of fixed effects",
    "single-small": "One regression of 1,000 rows",
    "dense-jax": "A dense batch, 10,000 × 100 × 5",
    "gradient-dense-float64": "Its gradient",
    "dense-wide-jax": "A wide batch, 2,000 × 500 × 20",
    "decay-batch-numpy": "2,048 nonlinear fits",
    "quantile-groups": "2,000 median regressions",
    "rolling": "Rolling windows over 2M rows",
}

# title, the description of each workload, and a note
SECTIONS = [
    (
        "Arrays",
        {
            "dense-jax": "10,000 × 100 × 5, coefficients, JAX arrays",
            "dense-jit": "The same under `jit`",
            "dense-numpy": "The same from NumPy",
            "dense-hc3-jax": "With HC3 errors, JAX arrays",
            "dense-hc3-numpy": "With HC3 errors, from NumPy",
            "dense-short-jax": "100,000 × 20 × 3",
            "dense-wide-jax": "2,000 × 500 × 20",
            "dense-shared-numpy": "One 500 × 6 design, 20,000 outcomes",
            "dense-shared-hc3-numpy": "The same with HC3 errors",
            "residualize-jax": "10,000 × 100 × 5, JAX arrays",
            "residualize-numpy": "The same from NumPy",
        },
        "jaxreg also checks each problem's rank and conditioning. With errors, it returns the whole\n"
        "covariance matrix, and the peers its diagonal.",
    ),
    (
        "Frames",
        {
            "ragged-sorted": "2M rows, 20,000 groups, 4 regressors, Polars",
            "ragged-shuffled": "The same in random order",
            "ragged-pandas": "Sorted, from pandas",
            "ragged-tiny": "1M groups of 5 rows, 2 regressors",
            "ragged-giant": "1.5M rows in one group, and 50,000 groups of 10",
            "ragged-wide": "100 groups of 500 to 3,500 rows, 200 regressors, classical errors",
            "single-large": "2M rows, 4 regressors, HC1",
            "single-medium": "100,000 rows",
            "single-tiny": "1,000 rows",
            "single-small": "1,000 rows, HC3, from pandas",
            "single-wide": "100,000 rows, 200 regressors, HC1",
            "outcomes": "20,000 outcomes of 500 rows, 5 regressors, HC3, from pandas",
        },
        "In the `ragged` workloads jaxreg gives standard errors, HC3 unless stated, and the peers give\n"
        "coefficients alone. The command also times a hand-written `np.bincount` solution with no errors,\n"
        "rank check or frame handling. It is not a peer, and it is faster on shuffled and on tiny groups.",
    ),
    (
        "Fixed effects",
        {
            "panel": "2M shuffled rows, 100,000 workers, 1,000 firms, 4 regressors, clustered",
            **{
                f"panel-{design}-{size}": f"{size.upper()} rows, {text}"
                for size in ("1m", "10m")
                for design, text in (
                    ("random", "firms at random"),
                    ("sequence", "firms in sequence"),
                    ("local", "rare local moves"),
                    ("movers", "rare random moves"),
                )
            },
            "panel-chain": "A chain of 50,000 levels in 150,000 rows",
        },
        "The designs of 1M and 10M rows have two regressors and effects for the worker, the firm and the\n"
        "year, with 10 years a worker and 23 workers a firm. The peers are R's fixest, from a frame and\n"
        "with errors, and `within`, which only demeans clean arrays. fixest is not run on the chain, nor\n"
        "on the poorly connected designs of 10M rows. Its process time leaves out starting R.",
    ),
    (
        "Generalized linear models and instruments",
        {
            "glm-logit": "10,000 logits of 100 rows, 4 regressors, HC3",
            "glm-poisson": "1M shuffled rows, 50,000 workers, 1,000 firms, 2 regressors, clustered",
            "iv-panel": "2SLS on that panel, with one endogenous term",
        },
        "polars-ds gives coefficients alone, with no check for separation.",
    ),
    (
        "Nonlinear fits",
        {
            "decay-batch-numpy": "2,048 fits of 200 rows, `arrays.nls`, HC3",
            "decay-batch-jit": "The same under `jit`",
            "decay-batch-frame": "The same by `nls` on a frame",
            "decay-batch-no-start": "By `distance_decay`, with no start",
            "decay-large-numpy": "One fit of 1M rows, `arrays.nls`, HC3",
            "decay-large-frame": "The same by `nls` on a frame",
            "decay-large-no-start": "By `distance_decay`, with no start",
        },
        "The model is the distance-decay production function, with five parameters. The peers always get\n"
        "a good start and clean arrays with the logarithms taken, and optimistix gives no errors.",
    ),
    (
        "Many small curves",
        {
            "logistic-no-start": "10,000 four-parameter logistic curves of 20 rows, no start, HC3",
            "logistic-shared": "The same with one shared parameter",
            "spots": "20,000 Gaussian spots of 5 × 5 pixels, `arrays.nls`, one start for all",
            "spots-poisson": "The same by Poisson likelihood",
        },
        "The peer is a loop of separate least-squares fits from a good start, in every row.",
    ),
    (
        "Gradients",
        {
            "gradient-dense-float64": "10,000 × 100 × 5, by `X` and `y`",
            "gradient-dense-float32": "The same in float32",
            "gradient-wide-float64": "256 × 64 × 32",
            "gradient-wide-float32": "The same in float32",
            "gradient-ragged": "2M rows in 20,000 groups",
            "gradient-nonlinear-float64": "2,048 fits of 200 rows, by `y`",
            "gradient-nonlinear-float32": "The same in float32",
        },
        "The loss is the sum of the squared coefficients. The command also times `jnp.linalg.lstsq`,\n"
        "lineax, one fit, and the writing of the result. In float32, jaxreg reorthogonalizes some of the\n"
        "wide problems, where the peer loses digits.",
    ),
    (
        "Slopes, quantiles, windows and resamples",
        {
            "avg-slopes": "200,000 rows, 3 variables",
            "quantile-large": "200,000 rows, 4 regressors",
            "quantile-groups": "2,000 groups of 100 rows",
            "rolling": "2M rows, 4 regressors, window 60, coefficients",
            "bootstrap": "999 pairs resamples of 10,000 rows",
        },
        "The process times of `avg-slopes` and `bootstrap` leave out the fit that they start from.",
    ),
]
