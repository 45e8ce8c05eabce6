"""Small MLPs for a conditional mean, one per cross-fitting fold, trained in parallel."""

__lazy_modules__ = ["optax"]

import operator
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxreg.runtime.compilation import jit

_BATCH_SIZE = 128
_STEPS_PER_ROUND = 40
_MAX_STALLED_ROUNDS = 5  # rounds without a lower validation loss, before early stopping
_MAX_VALIDATION_ROWS = 1024
_LEARNING_RATE = 0.01


class TrainingConfig(NamedTuple):
    """The architecture and training options shared by all folds."""

    width: int = 32
    depth: int = 2
    folds: int = 5
    max_steps: int = 4000
    seed: int = 0


def smooth_rectifier(x: Array) -> Array:
    """A smooth ReLU approximation, so marginal effects are smooth; cheaper than using `exp`."""
    return x * (1 + x * lax.rsqrt(1 + x * x)) / 2


def train_networks(
    X: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, " n"],
    weights: Any,
    fold: Int[np.ndarray, " n"],
    config: TrainingConfig,
) -> eqx.nn.MLP:
    """Return MLPs stacked on a leading fold axis, each trained with its fold held out.

    `X` and `y` must be standardized. A tenth of each network's rows, up to `_MAX_VALIDATION_ROWS`,
    form the validation set for early stopping.
    """
    rng, padded_size = np.random.default_rng(config.seed), 1 << len(y).bit_length()
    training_rows, validation_rows, training_counts = [], [], []
    for held_out_fold in range(config.folds):
        rows = rng.permutation(np.flatnonzero(fold != held_out_fold))
        validation_count = min(max(len(rows) // 10, 1), _MAX_VALIDATION_ROWS)
        validation_rows.append(
            np.resize(rows[:validation_count], min(padded_size // 8, _MAX_VALIDATION_ROWS))
        )
        training_rows.append(np.resize(rows[validation_count:], padded_size))
        training_counts.append(len(rows) - validation_count)
    # Pad to a power of two, so that new data seldom causes recompilation.
    data = [
        np.pad(np.float32(a), [(0, padded_size - len(y))] + [(0, 0)] * (a.ndim - 1))
        for a in (X, y, weights)
    ]
    keys = jax.random.split(jax.random.key(config.seed), config.folds)
    fold_inputs = keys, *map(np.array, (training_rows, validation_rows, training_counts))
    networks = _train_folds(config._replace(seed=0), data, fold_inputs)
    return jax.tree.map(lambda a: np.asarray(a, np.float64) if eqx.is_array(a) else a, networks)


@partial(jit, compiler=eqx.filter_jit)
def _train_folds(config: TrainingConfig, data: Any, fold_inputs: Any) -> Any:
    return eqx.filter_vmap(partial(_train_fold, config, data))(*fold_inputs)


def _train_fold(
    config: TrainingConfig,
    data: Any,
    key: Any,
    training_rows: Array,
    validation_rows: Array,
    training_count: Array,
) -> Any:
    """Train one MLP with AdamW, and return the averaged iterate of lowest validation loss."""
    X, y, weights = data
    network = eqx.nn.MLP(
        X.shape[1],
        "scalar",
        config.width,
        config.depth,
        smooth_rectifier,
        final_activation=operator.pos,  # unlike the default, it can be pickled
        dtype=X.dtype,
        key=key,
    )
    initial_params, static = eqx.partition(network, eqx.is_array)
    optimizer = optax.adamw(_LEARNING_RATE, weight_decay=0.05)

    def compute_loss(params: Any, rows: Array) -> Array:
        residuals = y[rows] - jax.vmap(eqx.combine(params, static))(X[rows])
        return jnp.mean(weights[rows] * residuals**2)

    def apply_step(carry: Any, rows: Array) -> Any:
        params, optimizer_state, average_params = carry
        updates, optimizer_state = optimizer.update(
            jax.grad(compute_loss)(params, rows), optimizer_state, params
        )
        params = optax.apply_updates(params, updates)
        # An exponential moving average of the iterates removes most of the minibatch noise.
        return (
            params,
            optimizer_state,
            optax.incremental_update(params, average_params, 0.03),
        ), None

    def run_round(carry: Any) -> Any:
        step_count, stalled_rounds, best_params, best_loss, training_state = carry
        batch_indices = jax.random.randint(
            jax.random.fold_in(key, step_count), (_STEPS_PER_ROUND, _BATCH_SIZE), 0, training_count
        )
        training_state, _ = lax.scan(apply_step, training_state, training_rows[batch_indices])
        validation_loss = compute_loss(training_state[2], validation_rows)
        best_params = jax.tree.map(
            partial(jnp.where, validation_loss < best_loss), training_state[2], best_params
        )
        return (
            step_count + _STEPS_PER_ROUND,
            jnp.where(validation_loss < best_loss, 0, stalled_rounds + 1),
            best_params,
            jnp.fmin(validation_loss, best_loss),
            training_state,
        )

    initial_carry = (
        0,
        0,
        initial_params,
        compute_loss(initial_params, validation_rows),
        (initial_params, optimizer.init(initial_params), initial_params),
    )
    final_carry = lax.while_loop(
        lambda carry: (carry[0] < config.max_steps) & (carry[1] < _MAX_STALLED_ROUNDS),
        run_round,
        initial_carry,
    )
    return eqx.combine(final_carry[2], static)
