"""Spillovers from a nearby university, in simulated firms: pooled, and for 2,000 regions."""

import numpy as np
import pandas as pd

import jaxreg

rng = np.random.default_rng(0)
regions, firms = 2000, 200
n = regions * firms
data = pd.DataFrame({name: rng.lognormal(0, 0.6, n) for name in ("K", "L", "U")})
data["region"] = np.arange(regions).repeat(firms)
data["metres"] = rng.uniform(0, 100_000, n)
half_distance = rng.lognormal(np.log(14_000), 0.3, regions).repeat(firms)
spillover = 0.5 * 0.5 ** (data.metres / half_distance) * data.U
data["Y"] = data.K**0.3 * data.L**0.6 * np.exp(1 + spillover + rng.normal(0, 0.1, n))

formula = "log(Y) ~ log(K) + log(L)"
pooled = jaxreg.distance_decay(formula, data, distance="metres", size="U", cluster="region")
print(pooled, "\n")
print(jaxreg.profile_interval(pooled, "lam"), "\n")

regional = jaxreg.distance_decay(formula, data, distance="metres", size="U", by="region")
print(regional, "\n")
correlation = np.corrcoef(regional.half_distance, half_distance[::firms])[0, 1]
print(f"Estimated and true half-distances correlate at {correlation:.2f}.")
