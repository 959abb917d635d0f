"""torchcodec's decoders, whose errors name their member. Importing this imports torch."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torchcodec import decoders

from ..._media.audio import Sound, for_ffmpeg, read_lossless_sound
from .. import internals
from .base import Source

_AudioDecoder: Any = internals.torchcodec_audio_decoder()


def _naming_errors(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def named(self: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(self, *arguments, **keywords)
        except RuntimeError as error:
            raise self.decoded_from.error(error) from error

    return named


class AudioDecoder(_AudioDecoder):
    """Starts only when it is needed. libsndfile answers ["array"] for lossless sound: the same
    samples, in half the time."""

    def __init__(self, data: bytes, source: Source) -> None:
        self._data, self.decoded_from, self._hf_encoded = data, source, source.value
        self._items: dict[str, Any] = {}
        self._is_started = False
        self.was_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Without FFmpeg's handle, which is an address in this process."""
        return AudioDecoder, (self._data, self.decoded_from), {"_items": self._items}

    def __getattr__(self, name: str) -> Any:
        """Asking whether a value is an array, or a decoded sound, must not start FFmpeg."""
        is_probe = name.startswith("__") or name in ("shape", "channels")
        if is_probe or vars(self).get("_is_started", True):
            raise AttributeError(name)
        self._start()
        return getattr(self, name)

    def __getitem__(self, key: str) -> Any:
        if key not in ("array", "sampling_rate"):
            return super().__getitem__(key)
        self.was_read = True
        self.decode_now()
        return self._items[key]

    @property
    def nbytes(self) -> int:
        return int(self._items["array"].nbytes) if self._items else 0

    @_naming_errors
    def get_samples_played_in_range(self, *arguments: Any, **keywords: Any) -> Any:
        self._start()
        samples = super().get_samples_played_in_range(*arguments, **keywords)
        if (wanted := self.decoded_from.feature.num_channels) not in (None, len(samples.data)):
            samples.data = samples.data.mean(0, keepdim=True).repeat(wanted, 1)
        return samples

    def sound(self) -> Sound:
        samples = self.get_all_samples()
        return Sound(samples.data.numpy(), samples.sample_rate)

    def decode_if_lossless(self) -> None:
        feature = self.decoded_from.feature
        if not self._items and feature.stream_index is None and feature.num_channels in (None, 1):
            self._keep(read_lossless_sound(self._data, feature.sampling_rate))

    def decode_now(self) -> None:
        self.decode_if_lossless()
        if not self._items:
            self._keep(self.sound())

    def _keep(self, sound: Sound | None) -> None:
        if sound:
            self._items = {"array": sound.mono(), "sampling_rate": sound.sampling_rate}

    def _start(self) -> None:
        if self._is_started:
            return
        feature = self.decoded_from.feature
        options = {"stream_index": feature.stream_index, "sample_rate": feature.sampling_rate}
        try:
            super().__init__(data := for_ffmpeg(self._data), **options)
            # To and from mono, FFmpeg would change the loudness. Other layouts are its to mix.
            if feature.num_channels not in (None, 1) and self.metadata.num_channels > 1:
                super().__init__(data, num_channels=feature.num_channels, **options)
        except (RuntimeError, ValueError) as error:
            raise self.decoded_from.error(error) from error
        self._is_started = True
        self.metadata.path = self._hf_encoded["path"]


class VideoDecoder(decoders.VideoDecoder):
    """It decodes when its user asks for frames, so that is when a damaged packet shows."""


for _name, _method in vars(decoders.VideoDecoder).items():
    if _name.startswith(("get_", "__getitem__")):
        setattr(VideoDecoder, _name, _naming_errors(_method))
