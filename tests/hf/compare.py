"""Equality that also minds classes, dtypes and shapes, which `==` lets pass."""

import numpy as np
import PIL.Image


def described(value):
    """Plain data that is equal only for values that a user could not tell apart."""
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(item) for item in value]
    if isinstance(value, PIL.Image.Image):
        return "image", value.mode, value.size, value.tobytes()
    if isinstance(value, np.ndarray) and value.dtype == object:
        return "objects", value.shape, described(value.tolist())
    if hasattr(value, "dtype"):
        return type(value).__name__, str(value.dtype), tuple(value.shape), repr(value.tolist())
    if hasattr(value, "get_all_samples"):
        return "sound", described(value["array"]), value["sampling_rate"]
    return type(value).__name__, repr(value)


def listed(value):
    """With every array as nested lists, which is how stock streams one."""
    if isinstance(value, dict):
        return {key: listed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [listed(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def assert_same(found, expected):
    assert described(found) == described(expected)
