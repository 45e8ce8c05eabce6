"""One table for all the tasks, drawn a column at a time as they ask for it."""

import zlib
from functools import cache

import jax.numpy as jnp
import numpy as np
import polars as pl
import pyarrow as pa

FRAMES = {
    "pandas": lambda table: table.to_pandas(),
    "Polars": pl.from_arrow,
    "Arrow": lambda table: table,
    "NumPy": lambda table: {name: table[name].to_numpy() for name in table.column_names},
}
ARRAYS = {"NumPy": np.asarray, "JAX": jnp.asarray}


class Data:
    """Rows come in no order. `g` has 100 rows a group, and `tiny` has ten."""

    def __init__(self, n):
        self.n, self.column = n, cache(self._draw)

    def _draw(self, name):
        n, rng = self.n, np.random.default_rng(zlib.crc32(name.encode()))
        match name:
            case "y":
                return self.column("x0") - self.column("x1") + rng.normal(size=n)
            case "curve":
                return 1 + 2 * np.exp(-self.column("D") / 20) + rng.normal(0, 0.1, n)
            case "D":
                return rng.uniform(0, 100, n)
            case "U":
                return np.ones(n)
            case "holes":
                return np.where(rng.random(n) < 0.05, np.nan, rng.normal(size=n))
            case "g" | "tiny":
                return rng.permutation(n) // (100 if name == "g" else 10)
            case "year" | "level":
                return rng.integers(20 if name == "year" else 50, size=n)
            case "text" | "state" | "category":
                keys = self.column("level" if name == "category" else "g")
                keys = keys // 10 if name == "state" else keys
                return pa.array([f"key {i:07}" for i in range(keys.max() + 1)]).take(keys)
            case "sector":
                return self.column("g") % 10
        return rng.normal(size=n)

    def frame(self, names, kind="pandas"):
        return FRAMES[kind](pa.table({name: self.column(name) for name in names}))

    def design(self, *shape):
        X = np.column_stack([np.ones(self.n), *(self.column(f"x{j}") for j in range(4))])
        return X.reshape(*shape, 5), self.column("y").reshape(shape)
