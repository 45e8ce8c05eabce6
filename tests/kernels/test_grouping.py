import numpy as np
import pytest
from assertions import assert_array_equal

from jaxreg.kernels.grouping import factorize, group_rows


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_factorize_and_group_rows_match_numpy(rng, dtype):
    info = np.iinfo(dtype)
    for choices in ([info.min, 5, info.max], [info.max - 3, info.max], [info.min, info.min + 2]):
        keys = np.array(choices, dtype)[rng.integers(len(choices), size=200)]
        distinct, expected = np.unique(keys, return_inverse=True)
        result = factorize(keys)
        assert_array_equal(result.codes, expected)
        assert_array_equal(keys[result.representative_rows], distinct)
        grouping = group_rows(200, result.codes, result.distinct_count, None)
        assert_array_equal(grouping.order, expected.argsort(kind="stable"))
        assert_array_equal(grouping.sizes, np.bincount(expected))
