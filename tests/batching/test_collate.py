from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import default_collate

from lightning_shards import ShardsError
from lightning_shards.batching.collate import collate

Pair = namedtuple("Pair", "left right")
integers = st.integers(-(2**63), 2**63 - 1)
leaves = st.sampled_from(
    [
        integers,
        st.floats(),
        st.booleans(),
        st.integers(0, 9) | st.floats(0, 9) | st.booleans(),
        st.text(max_size=3),
        st.binary(max_size=3),
        integers.map(lambda value: np.array([value, 1])),
        st.floats(0, 1).map(np.float32),
        integers.map(torch.tensor),
    ]
)
shapes = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3).map(lambda parts: st.tuples(*parts)),
        st.lists(inner, max_size=3).map(lambda parts: st.tuples(*parts).map(list)),
        st.tuples(inner, inner).map(lambda parts: st.builds(Pair, *parts)),
        st.dictionaries(st.text(max_size=2), inner, max_size=3).map(st.fixed_dictionaries),
        inner.map(lambda part: st.builds(OrderedDict, key=part)),
    ),
    max_leaves=5,
)


def spelled_out(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, repr(value.tolist())
    if isinstance(value, dict):
        return type(value), [(key, spelled_out(item)) for key, item in value.items()]
    return (type(value), list(map(spelled_out, value))) if isinstance(value, list | tuple) else value


@given(shapes.flatmap(lambda shape: st.lists(shape, min_size=1, max_size=4)))
def test_the_same_results_as_torch(samples):
    assert spelled_out(collate(samples)) == spelled_out(default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [{"a": 1, "bad": 2}, {"a": 1}],
        [{"a": 1}, {"a": 1, "bad": 2}],
        [{"bad": 1}, {"bad": None}],
        [{"bad": 1}, {"bad": "1"}],
        [{"bad": [1]}, {"bad": [1, 2]}],
        [{"bad": 10**30}, {"bad": 1}],
        [{"bad": torch.zeros(1)}, {"bad": torch.zeros(2)}],
    ],
)
def test_a_failure_names_the_key_and_the_hook(samples):
    with pytest.raises(ShardsError, match=r"(?s)\['bad'\].*`collate` hook"):
        collate(samples)
