import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assertions import assert_allclose

from jaxreg.kernels import linalg
from jaxreg.kernels.least_squares import compiled
from jaxreg.kernels.options import SolveOptions
from jaxreg.kernels.reductions import sum_rows
from jaxreg.kernels.tiles import Tile
from jaxreg.tracing.scalarize import UnsupportedError, scalarize


def test_scalarize_equals_vmap(x64, rng):
    def function(a, v):
        product = jnp.where(np.tri(3, dtype=bool), a, 0) @ a.T
        joined = jnp.concatenate([product[1], jnp.sqrt(abs(v))[:2] / 3])
        return {"sum": (product**2).sum(0), "any": (v > 0).any(), "v": joined, "1": jnp.ones(2)}

    args = jnp.asarray(rng.normal(size=(7, 3, 3))), jnp.asarray(rng.normal(size=(7, 3)))
    jax.tree.map(
        assert_allclose, scalarize(function, *args, sum_rows=sum_rows), jax.vmap(function)(*args)
    )
    with pytest.raises(UnsupportedError):
        scalarize(jnp.sin, args[1], sum_rows=sum_rows)
    assert_allclose(linalg.map_over_groups(jnp.sin, args[1], scalar=True), np.sin(args[1]))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="scalar algebra is for CPUs")
def test_scalar_algebra_stays_in_few_kernels(x64, monkeypatch):
    """If this version of JAX traces or fuses differently, results stay right but get slow."""
    monkeypatch.setattr(linalg, "UnsupportedError", KeyboardInterrupt)  # must not use the fallback
    tile = Tile(jnp.ones((5, 50, 6)), jnp.ones((5, 1, 50)), None)
    kernel = jax.jit(compiled.solve_dense_normal_equations, static_argnums=1)
    program = kernel.lower(tile, SolveOptions("HC3")).compile().as_text()
    assert program.count(" fusion(") < 45
