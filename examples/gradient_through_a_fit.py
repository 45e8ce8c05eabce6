"""Tune a shape that 100 decay curves share, by the gradient of their error on held-out rows."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxreg

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
x = rng.uniform(0.1, 4, (100, 60))
y = 3 * np.exp(-rng.uniform(0.3, 1, (100, 1)) * x**1.5) + rng.normal(0, 0.05, x.shape)


@jax.jit
@jax.value_and_grad
def held_out_error(power):
    def model(p, x):
        return p["size"] * jnp.exp(-p["rate"] * x**power)

    fit = jaxreg.arrays.nls(model, {"size": 1, "rate": 1}, x[:, :40], y[:, :40])
    return jnp.mean((jax.vmap(model)(fit.params, x[:, 40:]) - y[:, 40:]) ** 2)


optimizer, power = optax.adam(0.05), jnp.array(1.0, float)
state = optimizer.init(power)
for _ in range(100):
    error, gradient = held_out_error(power)
    update, state = optimizer.update(gradient, state)
    power = optax.apply_updates(power, update)
print(f"power {power:.3f} (truth 1.5), held-out RMSE {error**0.5:.3f} (noise 0.05)")
