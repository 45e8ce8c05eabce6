"""Fast, differentiable regression on JAX: thousands of groups in one call."""

# Only `ols` is imported at once; the other names load when they are first used.
__lazy_modules__ = [
    "jaxreg",
    "jaxreg.estimators.cef.dispatch",
    "jaxreg.estimators.decay.model",
    "jaxreg.estimators.decay.sup_test",
    "jaxreg.estimators.glm.fitting",
    "jaxreg.estimators.glm.model",
    "jaxreg.estimators.iv.model",
    "jaxreg.estimators.nls",
    "jaxreg.estimators.outcomes",
    "jaxreg.estimators.quantreg",
    "jaxreg.estimators.ridge",
    "jaxreg.estimators.rolling",
    "jaxreg.kernels.nonlinear.levenberg_marquardt",
    "jaxreg.postestimation.anova",
    "jaxreg.postestimation.best_linear_predictor",
    "jaxreg.postestimation.bootstrap.inference",
    "jaxreg.postestimation.fixed_effects",
    "jaxreg.postestimation.fwl",
    "jaxreg.postestimation.influence",
    "jaxreg.postestimation.marginal_effects.predictions",
    "jaxreg.postestimation.marginal_effects.slopes",
    "jaxreg.postestimation.marginal_effects.yitzhaki",
    "jaxreg.postestimation.omitted_variables",
    "jaxreg.postestimation.pooling.homogeneity",
    "jaxreg.postestimation.pooling.mean_group",
    "jaxreg.postestimation.pooling.shrink",
    "jaxreg.postestimation.profile",
    "jaxreg.postestimation.wald",
]

# Equinox imports this, which adds options to the key of every `jit` cache. If that happened on
# first use, the caller's jitted functions would compile again.
import jax.extend.core  # noqa: F401

from jaxreg import arrays, plot
from jaxreg.estimators.cef.dispatch import cef
from jaxreg.estimators.decay.model import DecayFit, distance_decay
from jaxreg.estimators.decay.sup_test import SupTest
from jaxreg.estimators.glm.fitting import GLMFit
from jaxreg.estimators.glm.model import glm
from jaxreg.estimators.iv.model import AndersonRubin, IVFit, anderson_rubin, iv
from jaxreg.estimators.nls import nls
from jaxreg.estimators.ols import ols
from jaxreg.estimators.outcomes import OutcomeFits
from jaxreg.estimators.quantreg import QuantileFit, QuantileFits, quantreg
from jaxreg.estimators.ridge import RidgeFit, ridge
from jaxreg.estimators.rolling import RollingFit, rolling_ols
from jaxreg.kernels.nonlinear.levenberg_marquardt import levenberg_marquardt
from jaxreg.kernels.status import JaxregWarning, Status
from jaxreg.postestimation.anova import anova
from jaxreg.postestimation.best_linear_predictor import Projection, best_linear_predictor
from jaxreg.postestimation.bootstrap.inference import Bootstrap, bootstrap
from jaxreg.postestimation.fixed_effects import fixed_effects
from jaxreg.postestimation.fwl import FWL, fwl
from jaxreg.postestimation.influence import Influence, influence
from jaxreg.postestimation.marginal_effects.predictions import predictions
from jaxreg.postestimation.marginal_effects.slopes import avg_slopes, slopes
from jaxreg.postestimation.marginal_effects.yitzhaki import Yitzhaki, yitzhaki
from jaxreg.postestimation.omitted_variables import OmittedVariableBias, omitted_variable_bias
from jaxreg.postestimation.pooling.homogeneity import Homogeneity, homogeneity
from jaxreg.postestimation.pooling.mean_group import MeanGroup, mean_group
from jaxreg.postestimation.pooling.shrink import Shrunk, shrink
from jaxreg.postestimation.profile import ProfileInterval, profile_interval
from jaxreg.postestimation.wald import Wald, wald
from jaxreg.results.fit import Fit

__version__ = "0.4.0"

__all__ = [
    "FWL",
    "AndersonRubin",
    "Bootstrap",
    "DecayFit",
    "Fit",
    "GLMFit",
    "Homogeneity",
    "IVFit",
    "Influence",
    "JaxregWarning",
    "MeanGroup",
    "OmittedVariableBias",
    "OutcomeFits",
    "ProfileInterval",
    "Projection",
    "QuantileFit",
    "QuantileFits",
    "RidgeFit",
    "RollingFit",
    "Shrunk",
    "Status",
    "SupTest",
    "Wald",
    "Yitzhaki",
    "anderson_rubin",
    "anova",
    "arrays",
    "avg_slopes",
    "best_linear_predictor",
    "bootstrap",
    "cef",
    "distance_decay",
    "fixed_effects",
    "fwl",
    "glm",
    "homogeneity",
    "influence",
    "iv",
    "levenberg_marquardt",
    "mean_group",
    "nls",
    "ols",
    "omitted_variable_bias",
    "plot",
    "predictions",
    "profile_interval",
    "quantreg",
    "ridge",
    "rolling_ols",
    "shrink",
    "slopes",
    "wald",
    "yitzhaki",
]
