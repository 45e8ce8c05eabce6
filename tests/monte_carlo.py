"""Monte Carlo studies run twice: briefly by default, and at full size under `-m slow`."""

import pytest
from scipy import stats


def parametrize_reps(quick, full):
    return pytest.mark.parametrize("reps", [quick, pytest.param(full, marks=pytest.mark.slow)])


def assert_rate(rate, reps, nominal, limits, full_reps):
    """Within `limits` at full size. A brief run gets the binomial 99% range, if that is wider."""
    __tracebackhide__ = True
    low, high = limits
    if reps < full_reps:
        min_count, max_count = stats.binom.interval(0.99, reps, nominal)
        low, high = min(low, min_count / reps), max(high, max_count / reps)
    assert low <= rate <= high
