"""The features of images, sound, video and meshes."""

import io
import re
import secrets
from collections.abc import Callable
from typing import IO, Any

import datasets
import PIL.Image
import pyarrow as pa

from ..._columns.codecs import bytes_remedy
from ..._errors import OR_SKIP, SampleError, WebDatasetError, logger
from ..._index.references import SCHEME, Reference
from ..._media.audio import read_sound, write_sound
from ..._media.image import image_pixels, in_mode, open_image
from ..._media.resample import RESIZABLE_MODES, Pixels, resized_file, resized_image
from ..._media.resize import Resize
from ..._stream.state.identity import file_name
from .base import Ours


class TaggedValue(dict[str, Any]):
    """An encoded media value that knows the stream it came from, even after a join."""

    stream: dict[str, Any]
    """The fields of `values.STREAM_FACTS`."""


class Frame(dict[str, Any]):
    """An encoded image of a cached clip, with the seed that all its frames share."""

    def __init__(self, value: dict[str, Any], seed: str) -> None:
        super().__init__(value)
        self.seed = seed


class CorruptImageError(SampleError, PIL.UnidentifiedImageError):
    """Also what stock raises, so that `except OSError` catches it."""


class CorruptMediaError(SampleError, RuntimeError):
    """Also what stock's decoders of sound and video raise."""


class OurMedia(Ours):
    decode: bool
    error_class: type[SampleError] = CorruptMediaError

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        """None for a corrupt member under `on_error="skip"`."""
        if self.decode and is_stored(value):
            return self.guarded(self._decode, value)
        return super().decode_example(value, token_per_repo_id)  # type: ignore[misc]

    def guarded(self, decode: Callable[[dict[str, Any]], Any], value: dict[str, Any]) -> Any:
        try:
            return decode(value)
        except (WebDatasetError, ImportError):
            raise
        except Exception as error:  # Decoders raise all manner of errors for corrupt input.
            problem = self.undecodable(value, error)
            if not self.skips(value):
                raise problem from error
            logger.warning("Skipped member %r: %s", problem.member, problem.cause)
            return None

    def skips(self, value: dict[str, Any]) -> bool:
        if isinstance(value, TaggedValue):
            return bool(value.stream["skips"])
        return self.origin.on_error == "skip"

    def undecodable(self, value: dict[str, Any], error: Exception) -> SampleError:
        reference = Reference.parse(value["path"]) if is_reference(value) else None
        member = _member_name(value["path"])
        return self.error_class(
            f"the member cannot be decoded: {type(error).__name__}: {error}",
            f"{bytes_remedy(member or '')}. Otherwise repair it (`webdataset-builder verify "
            f"--decode` lists all such members), {OR_SKIP}",
            shard=reference.shard if reference else None,
            member=member,
        )

    def _decode(self, value: dict[str, Any]) -> Any:
        raise NotImplementedError


class Image(OurMedia, datasets.Image):
    """`datasets.Image` that can crop and resize as it decodes. The keywords are never saved.

    Args:
        size: A side, or `(height, width)`.
        crop: `"center"`, `"random"`, or None to stretch the whole image.
        scale: The share of the area that is kept: a number for `"center"`, a range for `"random"`.
        flip: Whether to mirror half of the images.
    """

    error_class = CorruptImageError
    resize: Resize | None = None
    is_frame = True
    """Whether a cached list of these images is one clip. In a batch, each is another sample's."""

    def __init__(
        self,
        mode: str | None = None,
        decode: bool = True,
        id: str | None = None,
        *arguments: Any,
        size: int | tuple[int, int] | None = None,
        crop: str | None = "center",
        scale: float | tuple[float, float] | None = None,
        flip: bool = False,
        **keywords: Any,
    ) -> None:
        super().__init__(mode, decode, id, *arguments, **keywords)
        if size is None:
            if (crop, scale, flip) != ("center", None, False):
                raise ValueError("crop, scale and flip need a size, as in Image(size=224)")
            return
        self.resize = Resize.of(size, crop, scale, flip)
        if self.mode not in (None, *RESIZABLE_MODES):
            modes = ", ".join(RESIZABLE_MODES)
            raise ValueError(f"With a size, mode must be None or one of {modes}, not {self.mode!r}")

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) and self.resize == getattr(other, "resize", None)

    def __repr__(self) -> str:
        keywords = vars(self.resize).items() if self.resize else ()
        plain: str = super().__repr__()
        return plain[:-1] + "".join(f", {k}={v!r}" for k, v in keywords) + ")"

    def decode_example(self, value: Any, token_per_repo_id: Any = None) -> Any:
        image = super().decode_example(value, token_per_repo_id)
        if not self.resize or is_stored(value):
            return image
        return resized_image(image, self.resize, _seed_of(value)).image()  # It was a file's path.

    def _decode(self, value: dict[str, Any]) -> PIL.Image.Image:
        image: Any
        if self.resize:
            pixels = self._resized(value, self.resize)
            image = pixels.image()
            image.resized_from = value, pixels.array
        else:
            image = open_image(_bytes_of(value), self.mode)
            image.decoded_from = value
        return image  # type: ignore[no-any-return]

    def pixels(self, value: dict[str, Any]) -> Any:
        if self.resize:
            return self._resized(value, self.resize).array
        return image_pixels(_bytes_of(value), self.mode)

    def cast_image(self, image: PIL.Image.Image) -> PIL.Image.Image:
        """For an image that a user's function has returned. It is not cropped a second time."""
        value, image = getattr(image, "decoded_from", None), in_mode(image, self.mode)
        if not self.resize or (value is None and (image.height, image.width) == self.resize.size):
            return image
        return resized_image(image, self.resize, _seed_of(value)).image()

    def _resized(self, value: dict[str, Any], resize: Resize) -> Pixels:
        return resized_file(_bytes_of(value), self.mode, resize, _seed_of(value))


class Audio(OurMedia, datasets.Audio):
    """`datasets.Audio` that needs no torchcodec: values have "array" and "sampling_rate"."""

    def encode_example(self, value: Any) -> Any:
        if isinstance(value, dict) and "array" in value:
            return {"bytes": write_sound(value["array"], value["sampling_rate"]), "path": None}
        if isinstance(value, bytes):
            return {"bytes": value, "path": None}
        if is_stored(value):
            return {"bytes": value.get("bytes"), "path": value.get("path")}
        return super().encode_example(value)

    def cast_storage(self, storage: pa.Array) -> pa.Array:
        if pa.types.is_struct(storage.type) and storage.type.get_field_index("array") >= 0:
            sounds = [sound and self.encode_example(sound) for sound in storage.to_pylist()]
            storage = pa.array(sounds, self.pa_type)
        return super().cast_storage(storage)

    def _decode(self, value: dict[str, Any]) -> Any:
        if not datasets.config.TORCHCODEC_AVAILABLE:
            if needs_ffmpeg := re.search(r"[^/]*\.(aac|m4a)\b", value["path"] or "", re.I):
                raise ImportError(f"To decode {needs_ffmpeg[0]!r}, install torchcodec")
            return {
                "path": value["path"],
                **read_sound(_file_of(value), self.sampling_rate)._asdict(),
            }
        from .audio_decoder import AudioDecoder

        decoder = AudioDecoder(_bytes_of(value), value, self)
        if self.skips(value):
            decoder.decode_now()
        return decoder


class Video(OurMedia, datasets.Video):
    """`datasets.Video`, which reads a referenced clip only where it is played."""

    def _decode(self, value: dict[str, Any]) -> Any:
        content = _file_of(value) if value["bytes"] is None else value["bytes"]
        video = datasets.Video.decode_example(self, {"bytes": content, "path": value["path"]})
        video._hf_encoded = value
        return video


class Mesh(OurMedia, datasets.Mesh):
    def _decode(self, value: dict[str, Any]) -> Any:
        return datasets.Mesh.decode_example(
            self, {"bytes": _bytes_of(value), "path": value["path"]}
        )


MEDIA: dict[str, type[Any]] = {"image": Image, "audio": Audio, "video": Video, "mesh": Mesh}


def is_reference(value: Any) -> bool:
    return value.get("bytes") is None and (value.get("path") or "").startswith(SCHEME)


def is_stored(value: Any) -> bool:
    """Whether a value is a member's bytes or a reference to them, and not some other file."""
    return isinstance(value, dict) and (value.get("bytes") is not None or is_reference(value))


def _seed_of(value: Any) -> str:
    """What decides an image's random choices. Outside a stream, it is new at each read."""
    if isinstance(value, TaggedValue):
        facts = value.stream
        member = _member_name(facts["first_frame"] or value["path"])
        return f"{facts['pass']} {file_name(facts['shard'] or '')}/{member}"
    return value.seed if isinstance(value, Frame) else secrets.token_hex(8)


def _member_name(path: str | None) -> str | None:
    return Reference.parse(path).member if path and path.startswith(SCHEME) else path


def _bytes_of(value: dict[str, Any]) -> bytes:
    data = value["bytes"]
    return Reference.parse(value["path"]).read() if data is None else bytes(data)


def _file_of(value: dict[str, Any]) -> IO[bytes]:
    if value["bytes"] is None:
        return Reference.parse(value["path"]).open()
    return io.BytesIO(value["bytes"])
