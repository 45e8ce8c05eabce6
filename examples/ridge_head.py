"""Learn features from which a ridge regression recovers a new patient's drug concentration curve.

The network is shared by all patients and the head is fitted to each, in float32. The loss is the
heads' leave-one-out error, so the network learns features that generalize from few measurements.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import optax

import jaxreg


def simulate_patients(key, patient_count, row_count):
    """Hours, noisy concentrations and true ones, from a one-compartment model of an oral dose."""
    time_key, rate_key, noise_key = jr.split(key, 3)
    hours = 24 * jr.uniform(time_key, (patient_count, row_count)) ** 2
    variation = jnp.exp(0.35 * jr.normal(rate_key, (3, patient_count, 1)))
    peak, absorption, elimination = jnp.array([10, 1.5, 0.09])[:, None, None] * variation
    truth = peak * (jnp.exp(-elimination * hours) - jnp.exp(-absorption * hours))
    return hours, truth + 0.3 * jr.normal(noise_key, hours.shape), truth


class Model(eqx.Module):
    network: eqx.nn.MLP
    log_penalty: jax.Array

    def compute_features(self, hours):
        return jax.vmap(jax.vmap(self.network))(jnp.sqrt(hours[..., None]) - 2)

    def fit_heads(self, hours, y):
        # Some ReLU features are zero or collinear, and 10 rows are fewer than the 16 features.
        return jaxreg.arrays.ridge(self.compute_features(hours), y, jnp.exp(self.log_penalty))


optimizer = optax.adam(0.01)


@eqx.filter_jit
def train_step(model, state, key, row_count):
    hours, y, _ = simulate_patients(key, 32, row_count)
    loss, gradient = eqx.filter_value_and_grad(lambda m: m.fit_heads(hours, y).loo_mse.mean())(
        model
    )
    updates, state = optimizer.update(gradient, state)
    return eqx.apply_updates(model, updates), state, loss


@eqx.filter_jit
def compute_test_error(model, row_count):
    hours, y, truth = simulate_patients(jr.key(1), 200, row_count + 50)
    coef = model.fit_heads(hours[:, 50:], y[:, 50:]).coef
    predicted = jnp.einsum("pnk,pk->pn", model.compute_features(hours[:, :50]), coef)
    return jnp.sqrt(jnp.mean((predicted - truth[:, :50]) ** 2))


for row_count in (10, 100):
    network = eqx.nn.MLP(1, 16, 32, 1, final_activation=jax.nn.relu, key=jr.key(0))
    model = Model(network, jnp.zeros((), jnp.float32))
    state, before = (
        optimizer.init(eqx.filter(model, eqx.is_array)),
        compute_test_error(model, row_count),
    )
    for key in jr.split(jr.key(2), 300):
        model, state, loss = train_step(model, state, key, row_count)
        assert jnp.isfinite(loss)
    after = compute_test_error(model, row_count)
    print(
        f"{row_count} rows a patient: RMSE on new patients falls from {before:.2f} to {after:.2f}"
    )
