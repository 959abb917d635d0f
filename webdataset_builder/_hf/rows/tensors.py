"""A stream's rows and batches as torch, jax or NumPy arrays.

The results are those of `datasets`, which converts each row and then each batch of rows once more.
This spares its walk through every value, and converts whole columns where they are regular.
The second conversion widens NumPy's integers. Resized images are exempt from it.
"""

from collections.abc import Container
from typing import Any

import datasets
import numpy as np
import pyarrow as pa

from ..._errors import WebDatasetError
from ..._tar.keys import KEY, URL
from ..._threads import map_all, thread_count
from .. import internals
from ..features.media import Image, is_stored
from .decoding import Tokens, decode_all, name_sample_in, pace_for
from .resizing import resizes
from .values import Row, array_layout, holds_media, needs_decoding, one_array, python_values

FAST_FORMATS = ("torch", "jax", "numpy")


class Tensors:
    def __init__(self, format_type: str, tokens: Tokens) -> None:
        self._format, self._tokens = format_type, tokens
        self._formatter = internals.get_formatter(format_type)

    def value(self, value: Any, is_row: bool = True) -> Any:
        cls = type(value)
        if cls is str or value is None:
            return value
        if cls is dict:
            return {key: self.value(item, is_row) for key, item in value.items()}
        if cls is list:
            return self._formatter._consolidate([self.value(item, is_row) for item in value])
        if cls is _Pixels:
            return self._wrapped(value.array)
        if cls is np.ndarray and value.ndim == 1 and is_row and self._format == "numpy":
            return value if value.dtype != object else self._formatter._recursive_tensorize(value)
        if cls in (int, float, bool):
            return self._formatter._tensorize(value)
        return self._formatter._recursive_tensorize(value)

    def row(self, row: Row, resized: Container[str], is_row: bool = True) -> Any:
        """`value` of a row or batch, in which the columns in `resized` may be arrays already."""

        def marked(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(marked, value))
            is_pixels = isinstance(value, np.ndarray) and value.dtype == np.uint8
            return _Pixels(value) if is_pixels else value

        if resized and self._format == "numpy":
            row = {name: marked(value) if name in resized else value for name, value in row.items()}
        return self.value(row, is_row)

    def decode(self, value: Any, feature: Any) -> Any:
        """A decoded member for `value`. Images skip Pillow's object where they can."""
        if not (_gives_pixels(feature) and is_stored(value) and self._format in FAST_FORMATS):
            return feature.decode_example(value, token_per_repo_id=self._tokens)
        if (pixels := self._pixels(value, feature)) is None:
            return None
        if feature.resize:  # A DataLoader then stacks rows by plain copies.
            pixels = np.ascontiguousarray(pixels)
        return _Pixels(np.require(pixels, requirements="W"))

    def decode_all(self, values: list[Any], feature: Any) -> Any:
        """Decoded members for `value`. Any slice of resized images is one array already."""
        is_fast = _gives_pixels(feature) and feature.resize and self._format in FAST_FORMATS
        if is_fast and all(is_stored(value) and not feature.skips(value) for value in values):
            return self._images(values, feature)
        return decode_all(values, feature, self._tokens)

    def suits_ahead(self, feature: Any) -> bool:
        """Whether a batch of these may be made ahead. NumPy's of `int64` would be too large."""
        is_small = self._format != "numpy" or resizes(feature)
        is_image = _gives_pixels(feature) and needs_decoding(feature)
        return is_image and is_small and thread_count(feature.origin.num_threads) > 1

    def columns(self, table: pa.Table, features: datasets.Features, names: list[str]) -> Row:
        try:
            return {name: self._column(table[name], features[name]) for name in names}
        except WebDatasetError as error:
            name_sample_in(error, {n: table[n].to_pylist() for n in (KEY, URL) if n in features})
            raise

    def _column(self, chunks: pa.ChunkedArray, feature: Any) -> Any:
        if _gives_pixels(feature) and needs_decoding(feature):
            # Copying every file first, or joining the chunks, would keep the threads waiting.
            values = [v for c in chunks.chunks for v in python_values(c, feature, in_place=True)]
            if values and all(is_stored(value) and not feature.skips(value) for value in values):
                images = self._images(values, feature)
                if feature.resize or isinstance(images, _Pixels):
                    return self.value(images)
                return self._batch(images)
        array = one_array(chunks)
        if resizes(feature) and holds_media(feature):
            return self.value(python_values(array, feature, self.decode_all))
        block = None if array.null_count else _block(array, feature)
        if block is not None and (self._format != "jax" or _fits_jax(block)):
            column = self._formatter._tensorize(block)
            return column.copy() if column is block else column  # Arrow's memory is read-only.
        return self._batch(python_values(array, feature, self.decode_all))

    def _batch(self, values: list[Any]) -> Any:
        if self._format == "numpy":
            return self.value([self.value(value) for value in values], is_row=False)
        return self.value(values)

    def _images(self, values: list[Any], feature: Image) -> "_Pixels | list[_Pixels]":
        """Images of one shape are decoded straight into their batch."""
        first = self._pixels(values[0], feature)
        widens = self._format == "numpy" and first.dtype.kind in "iu" and not feature.resize
        block = np.empty((len(values), *first.shape), np.int64 if widens else first.dtype)
        if feature.resize and self._format == "torch":  # Channels stay last in memory.
            count, channels, height, width = block.shape
            block = block.reshape(count, height, width, channels).transpose(0, 3, 1, 2)

        def decode_into(number: int) -> _Pixels | None:
            pixels = self._pixels(values[number], feature)
            if (pixels.shape, pixels.dtype) != (first.shape, first.dtype):
                return _Pixels(np.require(pixels, requirements="W"))
            block[number] = pixels
            return None

        block[0] = first
        threads = pace_for(values[:1], feature.origin).threads
        odd = [None, *map_all(decode_into, range(1, len(values)), threads)]
        if not any(odd):
            return _Pixels(block)
        return [pixels or _Pixels(block[number].copy()) for number, pixels in enumerate(odd)]

    def _pixels(self, value: Any, feature: Image) -> Any:
        """With their axes in the format's order. None if the member is corrupt and skipped."""
        pixels = feature.guarded(feature.pixels, value)
        is_turned = self._format == "torch" and pixels is not None
        return np.atleast_3d(pixels).transpose(2, 0, 1) if is_turned else pixels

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
    """Tells images, which keep their dtype, from an array, which takes the format's default."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __getitem__(self, key: int | slice) -> "_Pixels":
        return _Pixels(self.array[key])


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
