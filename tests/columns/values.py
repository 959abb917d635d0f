"""JSON values that often collide in shape, with keys that mean something to `datasets`."""

from hypothesis import strategies as st

_keys = st.sampled_from(["a", "b", "", "_type", "feature", "dtype", "bytes", "path", "é.x", "\0"])
_leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 3),
    st.sampled_from([2**53, 2**53 + 1, -(2**63), 2**63, 10**30]),
    st.floats(allow_nan=False),
    st.sampled_from(["", "123", "null", "2020-01-01", "\ud83d", "猫\n\0"]),
)
json_values = st.recursive(
    _leaves,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(_keys, values, max_size=3),
    max_leaves=8,
)


def comparable(value):
    """An absent key equals a null one, and 1 equals 1.0, but not True."""
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(comparable, value))
    return (repr(value),) if isinstance(value, bool) or value != value else value
