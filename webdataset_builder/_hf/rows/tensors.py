"""Rows and batches as torch, jax or NumPy arrays.

The results are those of `datasets`, which converts each row of a stream and then each batch of rows
once more. This spares its walk through every value, and converts whole columns where they are
regular. The second conversion widens NumPy's integers, but media with keywords are exempt from it.
"""

import math
from collections.abc import Container
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._storage.local import pooled
from .. import internals
from ..features.base import LISTS, Padded
from ..features.media import Audio, DecodedClip, DecodedSound, Image, channels_of
from ..features.schemas import array_ndim, is_number
from .values import Row, array_layout, as_dicts, in_lists, one_array, python_values

ARRAY_FORMATS = ("torch", "jax", "numpy")


class Dense(NamedTuple):
    """Decoded media, which keep their dtype, where another array takes the format's default."""

    array: Any


class Tensors:
    def __init__(self, format_type: str, widens: bool = False, **options: Any) -> None:
        """`widens` is for a stream's batches. `options` are those of `with_format`."""
        self.takes_arrays = format_type in ARRAY_FORMATS
        self._format, self._widens = format_type, widens and format_type == "numpy"
        self._formatter = internals.get_formatter(
            format_type, **on_own_device(format_type, options)
        )
        self._options = options
        if format_type == "jax":
            import jax

            self._device = next(d for d in jax.devices() if str(d) == self._formatter.device)

    def value(self, value: Any, is_row: bool = True) -> Any:
        cls = type(value)
        if cls is str or value is None:
            return value
        if cls in (dict, Padded):
            return {key: self.value(item, is_row) for key, item in value.items()}
        if cls is list:
            return self._formatter._consolidate([self.value(item, is_row) for item in value])
        if cls is Dense:
            return self._wrapped(value.array)
        if cls in (DecodedSound, DecodedClip):
            return self._after_a_step(value, is_row)
        if cls is np.ndarray and value.ndim == 1 and is_row and self._format == "numpy":
            return value if value.dtype != object else self._formatter._recursive_tensorize(value)
        if cls in (int, float, bool):
            return self._formatter._tensorize(value)
        return self._formatter._recursive_tensorize(value)

    def row(self, row: Row, exempt: Container[str], is_row: bool = True) -> Any:
        """`value` of a row or a batch whose `exempt` columns may be arrays of media already."""

        def marked(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(marked, value))
            return Dense(value) if type(value) is np.ndarray and value.dtype.kind == "u" else value

        if exempt and self._format == "numpy":
            row = {name: marked(value) if name in exempt else value for name, value in row.items()}
        return self.value(row, is_row)

    def column(self, chunks: pa.ChunkedArray, feature: Any) -> Any:
        """A batch's column that holds no media to decode."""
        blocks = [_block(chunk, feature) for chunk in chunks.chunks]
        is_regular = all(b is not None and b.shape[1:] == blocks[0].shape[1:] for b in blocks)
        if is_regular and (self._format != "jax" or all(map(_fits_jax, blocks))):
            dtype = np.asarray(self._formatter._tensorize(blocks[0][:0])).dtype
            return self._wrapped(np.concatenate(blocks, dtype=dtype, casting="unsafe"))
        if self._format == "torch":
            return self._formatter._consolidate(self.items(one_array(chunks), feature))
        return self.values(python_values(one_array(chunks), feature), is_exempt=False)

    def items(self, array: pa.Array, feature: Any) -> list[Any]:
        """`value` of each value of a column without media. torch makes many tensors at once."""
        if array.type == pa.string() and not isinstance(feature, datasets.Json):
            return array.to_pylist()  # type: ignore[no-any-return]
        if self._format == "torch" and len(array) > array.null_count == 0:
            import torch

            if _holds_numbers(array):
                return list(torch.unbind_copy(self._formatter._tensorize(array.to_pylist())))
            if isinstance(feature, dict):
                columns = [self.items(array.field(key), feature[key]) for key in feature]
                return as_dicts(list(feature), columns, len(array))
            if isinstance(feature, LISTS) and not array_ndim(feature):
                items, lengths = array.flatten(), pc.list_value_length(array).to_pylist()
                if _holds_numbers(items) and len(items):
                    numbers = self._formatter._tensorize(items.to_pylist())
                    parts = torch.split_with_sizes_copy(numbers, lengths)
                    return [part if len(part) else [] for part in parts]  # As in stock.
                lists = in_lists(self.items(items, feature.feature), array)
                is_text = items.type == pa.string()
                return lists if is_text else list(map(self._formatter._consolidate, lists))
        # The other formats copy an array as they convert it.
        return list(map(self.value, python_values(array, feature, self._format != "numpy")))

    def values(self, values: Any, is_exempt: bool) -> Any:
        if self._widens and not is_exempt and isinstance(values, list):
            return self.value([self.value(value) for value in values], is_row=False)
        return self.value(values)

    def oriented(self, array: Any, feature: Any) -> Any:
        """One decoded value, with its axes in the format's order."""
        if not self._moves_channels(feature):
            return array
        return np.atleast_3d(array).transpose(*range(array.ndim - 3), -1, -3, -2)

    def channels_last(self, batch: Any, feature: Any) -> Any:
        """A view of a batch of oriented images that has the axes in which they are decoded."""
        return batch.transpose(0, 2, 3, 1) if self._moves_channels(feature) else batch

    def empty(self, count: int, feature: Any, like: Any) -> Any:
        """A batch for values like this oriented one."""
        if feature.keywords and self._moves_channels(feature):  # They stay last in memory.
            batch = _empty((count, *np.moveaxis(like, -3, -1).shape), like.dtype)
            return np.moveaxis(batch, -1, -3)
        widens = self._widens and like.dtype.kind in "iu" and not feature.keywords
        return _empty((count, *like.shape), np.int64 if widens else like.dtype)

    def _moves_channels(self, feature: Any) -> bool:
        if self._format != "torch" or isinstance(feature, Audio):
            return False
        return isinstance(feature, Image) or feature.dimension_order == "NCHW"

    def _after_a_step(self, value: Any, is_row: bool) -> Any:
        """Formats a sound or a clip that a user's function has seen, like one decoded directly."""
        is_sound, source = isinstance(value, dict), value.decoded_from
        if not (source and source.feature.keywords and self.takes_arrays):
            return self.value(dict(value) if is_sound else np.asarray(value), is_row)
        array = channels_of(value) if is_sound else np.asarray(value)
        return self._wrapped(self.oriented(array, source.feature))

    def _wrapped(self, array: Any) -> Any:
        if self._format == "torch":
            import torch

            tensor = torch.from_numpy(array)
            return self._formatter._tensorize(tensor) if self._options else tensor
        if self._format == "jax":
            import jax

            with jax.default_device(self._device):
                return jax.numpy.asarray(array, **self._formatter.jnp_array_kwargs)
        return np.asarray(array, **self._options)


def on_own_device(format_type: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """`datasets` takes jax's first device, which in a cluster is that of the first machine."""
    if format_type != "jax" or options.get("device"):
        return options
    import jax

    return options | {"device": str(jax.local_devices()[0])}


def _holds_numbers(array: pa.Array) -> bool:
    return is_number(array.type) and not array.null_count


def _empty(shape: tuple[int, ...], dtype: Any) -> Any:
    return pooled(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _block(array: pa.Array, feature: Any) -> Any:
    """A column of numbers, or of arrays of one shape, as one array."""
    if _holds_numbers(array):
        return array.to_numpy(zero_copy_only=False)
    layout = array_layout(getattr(array, "storage", array), feature)
    if layout is None or not layout[0].size or (layout[1] != layout[1][0]).any():
        return None
    return layout[0].reshape(len(array), *layout[1][0])


def _fits_jax(block: Any) -> bool:
    """jax refuses a large Python integer, but would wrap the same number in an array."""
    return block.ndim > 1 or block.dtype.kind == "f" or bool((np.abs(block) < 2**31).all())
