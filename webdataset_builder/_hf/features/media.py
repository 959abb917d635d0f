"""The features of images, sound, video and meshes.

The keywords that ours add to their parents', such as `size`, shape what is decoded and are never
saved.
"""

import re
import zlib
from collections.abc import Callable
from typing import Any

import datasets
import numpy as np
import PIL.Image
import pyarrow as pa

from ..._errors import SampleError, logger
from ..._index.references import Reference
from ..._media.audio import Cutter, DoubtfulSoundError, Sound, Stretch, read_sound, write_sound
from ..._media.files import image_file
from ..._media.image import image_pixels, in_mode, open_image
from ..._media.jpeg import Job
from ..._media.resample import LABEL_MODES, resized_file, resized_image
from ..._media.resize import Draw, Resize
from ..._media.video import Clip, read_clip
from .base import Encoded, Ours, Source, Tokens, fresh_seed, is_stored, recast, source_of


class CorruptImageError(SampleError, PIL.UnidentifiedImageError):
    """Also what stock raises, so that `except OSError` catches it."""


class CorruptMediaError(SampleError, RuntimeError):
    """Also what stock's decoders of sound and video raise."""


class DecodedSound(dict[str, Any]):
    """A sound's "path", "array" and "sampling_rate". The array is the mean of its `channels`."""

    decoded_from: Source | None = None
    channels: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class DecodedClip(np.ndarray[Any, Any]):
    """An array that can know its source."""

    decoded_from: Source | None = None


class OurMedia(Ours):
    decode: bool
    error_class: type[SampleError] = CorruptMediaError
    keywords: Any = None
    batch_axes = 0
    """How many of the lists around these values are batches, whose items are different samples."""

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.keywords == getattr(other, "keywords", None)

    def __repr__(self) -> str:
        keywords = vars(self.keywords).items() if self.keywords else ()
        return super().__repr__()[:-1] + "".join(f", {k}={v!r}" for k, v in keywords) + ")"

    @property
    def converts(self) -> bool:
        """Whether it gives something other than what a file holds."""
        settings = "keywords", "mode", "sampling_rate", "num_channels"
        return any(getattr(self, name, None) for name in settings)

    @property
    def has_sizes(self) -> bool:
        """Whether its values choose among several sizes."""
        resize = getattr(self.keywords, "resize", self.keywords)
        return isinstance(resize, Resize) and len(resize.size) > 1

    @property
    def gives_arrays(self) -> bool:
        """Whether `array` is what tensor formats show. A user's subclass may decode otherwise."""
        is_array = self.keywords or isinstance(self, Image)
        return bool(is_array) and type(self).decode_example is OurMedia.decode_example

    def decode_example(self, value: Any, token_per_repo_id: Tokens = None) -> Any:
        """None for a corrupt member under `on_error="skip"`."""
        if self.decode and self.converts and isinstance(value, dict) and not is_stored(value):
            value = Encoded.of(value, bytes=file_at(value["path"], token_per_repo_id))
        if self.decode and is_stored(value):
            return self.guarded(self._decode, value)
        return super().decode_example(value, token_per_repo_id)  # type: ignore[misc]

    def array(self, value: dict[str, Any]) -> Any:
        """A stored value as an array, or None for a corrupt member under `on_error="skip"`."""
        return self.guarded(self._array, value)

    def cast(self, value: Any, draw: Draw | None, tokens: Tokens) -> Any:
        """Any value as this feature gives it, also one that a user's function has seen or made."""
        source = source_of(value)
        if source and (source.feature == self or not self.converts):
            return value
        if is_stored(value):
            return self.decode_example(value, tokens)
        return self._cast_decoded(value, draw, tokens)

    def _cast_decoded(self, value: Any, draw: Draw | None, tokens: Tokens) -> Any:
        return self.decode_example(Encoded.of(self.encoded(value), draw=draw), tokens)

    def encoded(self, value: Any) -> Any:
        """The file that a value came from, unless the value has changed. Otherwise a new one."""
        if is_stored(value):
            return value
        return original_of(value) or self.encode_example(value)  # type: ignore[attr-defined]

    def to_store(self, value: Any) -> Any:
        """What a cached `map` stores, so that the keywords give this value again."""
        return dict(original) if (original := original_of(value)) else value

    def guarded(self, decode: Callable[[Encoded], Any], value: dict[str, Any]) -> Any:
        if not isinstance(value, Encoded) or (self.keywords and not value.draw):
            is_random = self.keywords and self.keywords.is_random
            value = Encoded.of(value, draw=Draw(fresh_seed() if is_random else ""))
        try:
            return decode(value)
        except ImportError:
            raise
        except Exception as error:  # Decoders raise all manner of errors for corrupt input.
            problem = Source(value, self).error(error)
            if not (isinstance(problem, self.error_class) and self.skips(value)):
                raise problem from (error.__cause__ if problem is error else error)
            logger.warning("Skipped member %r: %s", problem.member, problem.cause)
            return None

    def skips(self, value: Encoded) -> bool:
        skips = value.context.skips
        return self.origin.on_error == "skip" if skips is None else skips

    def is_intact(self, value: Any, encoded: Encoded) -> bool:
        """Whether a decoded value is still what its file gives."""
        return np.array_equal(value, self._decode(encoded))

    def _decode(self, value: Encoded) -> Any:
        raise NotImplementedError

    def _array(self, value: Encoded) -> Any:
        raise NotImplementedError


class Image(OurMedia, datasets.Image):
    """`datasets.Image` that can crop and resize as it decodes.

    Args:
        size: A side, `(height, width)`, or a list of those, of which an image takes the nearest.
        crop: `"center"`, `"random"`, or None to stretch the whole image.
        scale: The share of the area that is kept: a number for `"center"`, a range for `"random"`.
        ratio: The range of a random box's aspect, relative to that of `size`.
        flip: Whether to mirror half of the images.
        resample: `"bilinear"`, `"bicubic"`, `"lanczos"` or `"nearest"`.
    """

    error_class = CorruptImageError
    keywords: Resize | None

    def __init__(
        self,
        mode: str | None = None,
        *arguments: Any,
        size: int | tuple[int, int] | list[tuple[int, int]] | None = None,
        crop: str | None = "center",
        scale: float | tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        flip: bool = False,
        resample: str | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(mode, *arguments, **keywords)
        self.keywords = Resize.of(size, crop, scale, ratio, flip, resample)
        if self.keywords and mode in LABEL_MODES:
            raise ValueError(f"Leave out mode={mode!r}: such images keep their labels without it")

    def _cast_decoded(self, value: Any, draw: Draw | None, tokens: Tokens) -> Any:
        if hasattr(value, "shape"):  # Under the torch format, channels come first.
            pixels = value.permute(1, 2, 0).squeeze(2) if hasattr(value, "permute") else value
            value = open_image(self.encode_example(np.asarray(pixels))["bytes"], None)
        source = source_of(value)
        # Where the pixels at hand are those of the whole file, it need not be decoded again.
        was_converted = source and source.feature.converts
        if not isinstance(value, PIL.Image.Image) or (was_converted and original_of(value)):
            return super()._cast_decoded(value, draw, tokens)
        image, is_whole = in_mode(value, self.mode), source and not source.feature.keywords
        if self.keywords and (is_whole or not self._has_size(image)):
            return resized_image(image, self.keywords, draw or Draw("")).image()
        return image

    def to_store(self, value: Any) -> Any:
        value = super().to_store(value)
        if isinstance(value, PIL.Image.Image) and self._has_size(value):
            return {"bytes": image_file(value), "path": self._sized_path}
        return value

    def _has_size(self, image: PIL.Image.Image) -> bool:
        return bool(self.keywords and (image.height, image.width) in self.keywords.size)

    @property
    def _sized_path(self) -> str:
        """Stands for the path of a stored image to which these keywords were applied already."""
        return f"{zlib.crc32(repr(self.keywords).encode()):08x}.sized"

    def _resize_for(self, value: Encoded) -> Resize | None:
        is_sized = (value["path"] or "").endswith(".sized") and value["path"] == self._sized_path
        return None if is_sized else self.keywords

    def _decode(self, value: Encoded) -> PIL.Image.Image:
        if resize := self._resize_for(value):
            image = resized_file(value.read(), self.mode, resize, value.draw).image()
        else:
            image = open_image(value.read(), self.mode)
        image.decoded_from = Source(value, self)  # type: ignore[attr-defined]
        return image

    def _array(self, value: Encoded) -> Any:
        if resize := self._resize_for(value):
            return np.asarray(resized_file(value.read(), self.mode, resize, value.draw).pixels)
        return image_pixels(value.read(), self.mode)

    def job(self, value: Encoded) -> Job | None:
        """What the kernel needs to make `array(value)`, if the value holds a JPEG that it takes."""
        if value["bytes"] is None:
            return None
        return Job.of(value["bytes"], self.mode, self._resize_for(value), value.draw)


class Audio(OurMedia, datasets.Audio):
    """`datasets.Audio` that needs no torchcodec: values have "array" and "sampling_rate".

    Args:
        duration: The seconds to keep. A shorter sound is padded at its end with zeros.
        crop: Which stretch is kept: the `"center"`, a `"random"` one, or the `"start"`.
    """

    keywords: Stretch | None

    def __init__(
        self, *arguments: Any, duration: float | None = None, crop: str = "center", **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.keywords = Stretch.of(duration, crop)

    def encode_example(self, value: Any) -> Any:
        if _is_decoded_sound(value) and (isinstance(value, dict) or not original_of(value)):
            return {
                "bytes": write_sound(channels_of(value), int(value["sampling_rate"])),
                "path": None,
            }
        if isinstance(value, bytes):
            return {"bytes": value, "path": None}
        if is_stored(value):
            return {"bytes": value.get("bytes"), "path": value.get("path")}
        _refuse_array(value)
        return super().encode_example(value)

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        if pa.types.is_struct(storage.type) and storage.type.get_field_index("array") >= 0:
            sounds = [sound and self.encode_example(sound) for sound in storage.to_pylist()]
            storage = pa.array(sounds, self.pa_type)
        return super().cast_storage(storage)

    def is_intact(self, value: Any, encoded: Encoded) -> bool:
        if not getattr(value, "was_read", True):
            return True
        anew = self._decode(encoded)
        return all(np.array_equal(value[key], anew[key]) for key in ("array", "sampling_rate"))

    def _decode(self, value: Encoded) -> Any:
        if datasets.config.TORCHCODEC_AVAILABLE and not self.keywords:
            decoder = self._decoder(value)
            if self.skips(value):
                decoder.decode_now()
            return decoder
        sound = self._sound(value)
        decoded = DecodedSound(
            path=value["path"], array=sound.mono(), sampling_rate=sound.sampling_rate
        )
        decoded.decoded_from, decoded.channels = Source(value, self), sound.samples
        return decoded

    def _array(self, value: Encoded) -> Any:
        return self._sound(value).samples

    def _sound(self, value: Encoded) -> Sound:
        rate, has_ffmpeg = self.sampling_rate, datasets.config.TORCHCODEC_AVAILABLE
        if not has_ffmpeg and re.search(r"\.(aac|m4a|mp4)\b", value.member or "", re.I):
            raise ImportError(f"To decode {value.member!r}, install torchcodec")
        if not self.keywords:
            return read_sound(value.read()).converted(None, 1).converted(rate)
        cutter = Cutter(self.keywords, value.draw, rate, self.num_channels)
        try:
            if not self.stream_index:
                return cutter.from_file(value.read())
        except DoubtfulSoundError:
            if not has_ffmpeg:
                raise
        return cutter.from_sound(recast(self, Audio, sampling_rate=None)._decoder(value).sound())

    def _decoder(self, value: Encoded) -> Any:
        from .torchcodec import AudioDecoder

        return AudioDecoder(value.read(), Source(value, self))


class Video(OurMedia, datasets.Video):
    """`datasets.Video` that can decode a clip of a fixed number of frames to an array.

    Args:
        num_frames: How many frames a clip has. The other keywords need it.
        fps: Take consecutive frames at this rate, and not frames spread over the whole video.
        size, crop, scale, ratio, flip: As for `Image`. `crop` also says where a clip at `fps` lies.
    """

    keywords: Clip | None

    def __init__(
        self,
        *arguments: Any,
        num_frames: int | None = None,
        fps: float | None = None,
        size: int | tuple[int, int] | list[tuple[int, int]] | None = None,
        crop: str | None = "center",
        scale: float | tuple[float, float] | None = None,
        ratio: tuple[float, float] | None = None,
        flip: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.keywords = Clip.of(num_frames, fps, size, crop, scale, ratio, flip)

    def encode_example(self, value: Any) -> Any:
        _refuse_array(value)
        return super().encode_example(value)

    def is_intact(self, value: Any, encoded: Encoded) -> bool:
        return not self.keywords or super().is_intact(value, encoded)

    def _decode(self, value: Encoded) -> Any:
        if self.keywords:
            video = self._array(value).view(DecodedClip)
        else:
            # A video that is a reference is read only where it is played.
            content = value["bytes"] or Reference.parse(value["path"]).open()
            video = datasets.Video.decode_example(self, {"bytes": content, "path": value["path"]})
            from .torchcodec import VideoDecoder

            video.__class__, video._hf_encoded = VideoDecoder, value
        video.decoded_from = Source(value, self)
        return video

    def _array(self, value: Encoded) -> Any:
        assert self.keywords
        return read_clip(value.read(), self.keywords, value.draw, self.stream_index)


class Mesh(OurMedia, datasets.Mesh):
    def _decode(self, value: Encoded) -> Any:
        return datasets.Mesh.decode_example(self, {"bytes": value.read(), "path": value["path"]})


MEDIA: dict[str, type[Any]] = {"image": Image, "audio": Audio, "video": Video, "mesh": Mesh}


def original_of(value: Any) -> Encoded | None:
    """The stored value that a decoded one came from, if nobody has changed that since."""
    source = source_of(value)
    return source.value if source and source.feature.is_intact(value, source.value) else None


def channels_of(sound: Any) -> Any:
    """Channels by samples. Once its "array" has changed, a sound has only that."""
    channels, array = getattr(sound, "channels", None), np.asarray(sound["array"])
    is_current = channels is not None and np.array_equal(Sound(channels, 0).mono(), array)
    return channels if is_current else np.atleast_2d(array)


def _is_decoded_sound(value: Any) -> bool:
    return "array" in value if isinstance(value, dict) else hasattr(value, "was_read")


def _refuse_array(value: Any) -> None:
    if hasattr(value, "shape"):
        raise TypeError(
            "A sound or a clip that has become an array cannot be cast or stored as media. Cast "
            "before the `map` or `filter`, or give the column the features of an array."
        )


def file_at(path: str, tokens: Tokens) -> bytes:
    """Another builder's media may be paths or URLs, which `datasets` reads as it embeds them."""
    stored = pa.array([{"bytes": None, "path": path}], datasets.Image.pa_type)
    data: bytes = datasets.Image().embed_storage(stored, tokens)[0]["bytes"].as_py()
    return data
