"""A stream's rows and batches as torch, jax or NumPy arrays.

The results are those of `datasets`, which converts each row and then each batch of rows once more.
This spares its walk through every value, and converts whole columns where they are regular.
"""

from functools import partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from . import host
from .decoding import Tokens, decode_all, decode_in_order, pace_for
from .features import Image, is_stored
from .values import array_layout, needs_decoding, python_values

FAST_FORMATS = ("torch", "jax", "numpy")


class Tensors:
    def __init__(self, format_type: str, tokens: Tokens) -> None:
        self._format, self._tokens = format_type, tokens
        self._formatter = host.get_formatter(format_type)

    def value(self, value: Any, is_row: bool = True) -> Any:
        cls = type(value)
        if cls is str or value is None:
            return value
        if cls is dict:
            return {key: self.value(item, is_row) for key, item in value.items()}
        if cls is list:
            return self._formatter._consolidate([self.value(item, is_row) for item in value])
        if cls is _Pixels:
            return self._image(value.array)
        if cls is np.ndarray and value.ndim == 1 and is_row and self._format == "numpy":
            return value if value.dtype != object else self._formatter._recursive_tensorize(value)
        if cls in (int, float, bool):
            return self._formatter._tensorize(value)
        return self._formatter._recursive_tensorize(value)

    def decode(self, value: Any, feature: Any) -> Any:
        """A decoded member for `value`. Images skip Pillow's object where they can."""
        if _gives_pixels(feature) and is_stored(value) and self._format in FAST_FORMATS:
            pixels = feature.guarded(feature.pixels, value)
            return None if pixels is None else _Pixels(pixels)
        return feature.decode_example(value, token_per_repo_id=self._tokens)

    def column(self, array: pa.Array, feature: Any) -> Any:
        block = None if array.null_count else _block(array, feature)
        if block is not None and (self._format != "jax" or _fits_jax(block)):
            column = self._formatter._tensorize(block)
            return column.copy() if column is block else column  # Arrow's memory is read-only.
        if _gives_pixels(feature) and needs_decoding(feature):
            values = python_values(array, feature)
            if all(map(is_stored, values)):
                return self._images(values, feature)
        return self._batch(python_values(array, feature, partial(decode_all, tokens=self._tokens)))

    def _batch(self, values: list[Any]) -> Any:
        if self._format == "numpy":
            return self.value([self.value(value) for value in values], is_row=False)
        return self.value(values)

    def _images(self, values: list[Any], feature: Image) -> Any:
        """Images of one shape are decoded straight into their batch."""
        first = self._laid_out(self.decode(values[0], feature).array)
        widened = {"i": np.int64, "u": np.int64}.get(first.dtype.kind, first.dtype)
        block = np.empty(
            (len(values), *first.shape), widened if self._format == "numpy" else first.dtype
        )

        def decode_into(number: int) -> Any:
            pixels = self.decode(values[number], feature)
            laid_out = self._laid_out(pixels.array)
            if (laid_out.shape, laid_out.dtype) != (first.shape, first.dtype):
                return pixels
            block[number] = laid_out
            return None

        block[0] = first
        pace = pace_for(values[:1], feature.origin)
        odd = [None, *decode_in_order(decode_into, range(1, len(values)), pace)]
        if not any(odd):
            return self._wrapped(block)
        images = [
            self._image(pixels.array) if pixels else self._wrapped(block[number].copy())
            for number, pixels in enumerate(odd)
        ]
        return self.value(images, is_row=False) if self._format == "numpy" else images

    def _image(self, pixels: Any) -> Any:
        return self._wrapped(self._laid_out(pixels if pixels.flags.writeable else pixels.copy()))

    def _laid_out(self, pixels: Any) -> Any:
        return np.atleast_3d(pixels).transpose(2, 0, 1) if self._format == "torch" else pixels

    def _wrapped(self, array: Any) -> Any:
        if self._format == "torch":
            import torch

            return torch.from_numpy(array)
        if self._format == "jax":
            import jax

            with jax.default_device(jax.devices()[0]):
                return jax.numpy.asarray(array)
        return array


class _Pixels:
    """Tells an image, which keeps its dtype, from an array, which takes the format's default."""

    def __init__(self, array: Any) -> None:
        self.array = array


def _gives_pixels(feature: Any) -> bool:
    """Whether `Image.pixels` equals the decoded image, which a user's subclass may change."""
    return isinstance(feature, Image) and type(feature).decode_example is Image.decode_example


def _block(array: pa.Array, feature: Any) -> Any:
    """A column of numbers, or of arrays of one shape, as one array."""
    if isinstance(feature, datasets.Value | datasets.ClassLabel):
        is_number = pa.types.is_integer(array.type) or pa.types.is_floating(array.type)
        return array.to_numpy() if is_number else None
    layout = array_layout(getattr(array, "storage", array), feature)
    if layout is None or not layout[0].size or (layout[1] != layout[1][0]).any():
        return None
    return layout[0].reshape(len(array), *layout[1][0])


def _fits_jax(block: Any) -> bool:
    """jax refuses a large Python integer, but would wrap the same number in an array."""
    return block.ndim > 1 or block.dtype.kind == "f" or bool((np.abs(block) < 2**31).all())
