"""Selection of the execution path, working dtype and output array type for a call on arrays."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxreg.arrays.batch import get_working_dtype, is_on_accelerator, is_traced
from jaxreg.arrays.sharding import ShardingPlan
from jaxreg.kernels.status import warn_about_statuses
from jaxreg.runtime.threads import run_in_worker


@dataclass(frozen=True, eq=False)
class Target:
    """Where and in which dtype a call runs, as inferred from its inputs."""

    dtype: np.dtype
    sharding: ShardingPlan | None
    is_jax: bool  # whether the results are JAX arrays
    is_traced: bool
    on_host: bool  # concrete data on one CPU, which host threads feed to kernels of fixed shapes
    device: Any  # the one device of concrete JAX inputs, if they are committed to it

    @staticmethod
    def from_inputs(data: Any, options: Any = (), sharding: ShardingPlan | None = None) -> "Target":
        """Infer the target from `data`; `options` (ids, starts) affect it only if traced."""
        arrays = [leaf for leaf in jax.tree.leaves(data) if isinstance(leaf, jax.Array)]
        arrays += filter(is_traced, jax.tree.leaves(options))
        sharding, traced = sharding if arrays else None, is_traced(arrays)
        on_host = not (traced or sharding or is_on_accelerator(arrays))
        device = (
            next((a.device for a in arrays if a.committed), None)
            if not (traced or sharding)
            else None
        )
        return Target(get_working_dtype(arrays), sharding, bool(arrays), traced, on_host, device)

    def use_device(self) -> AbstractContextManager[Any]:
        """Make the inputs' device the default, so that block sizes are chosen for it."""
        return (
            jax.default_device(self.device)
            if isinstance(self.device, jax.Device)
            else nullcontext()
        )

    def run[T](
        self, inputs: Any, host: Callable[[Any], T] | None, compiled: Callable[[Any], T]
    ) -> T:
        """Call `host` on NumPy inputs if `on_host`; otherwise call `compiled`."""
        if host is not None and self.on_host:
            result = host(jax.tree.map(np.asarray, inputs))
            return jax.device_put(result, self.device) if self.is_jax else result
        if self.is_jax:
            with self.use_device():
                return compiled(inputs)
        return run_in_worker(lambda: jax.tree.map(np.array, compiled(inputs)))  # in float64


def warn_if_numpy(status: Any) -> None:
    """Warn about NumPy statuses only, since reading a JAX array would block on its device."""
    if isinstance(status, np.ndarray | np.generic):
        warn_about_statuses(status, "problems", stacklevel=5)  # skip the estimator and decorator
