"""torchcodec's audio decoder, started only when it is needed. Importing this imports torch."""

from typing import Any

from ..._media.audio import Sound, read_lossless_sound
from .. import internals

_Decoder: Any = internals.torchcodec_audio_decoder()


class AudioDecoder(_Decoder):
    """libsndfile answers ["array"] for lossless sound: the same samples, in half the time."""

    def __init__(self, data: bytes, stored: dict[str, Any], feature: Any) -> None:
        self._data, self._hf_encoded, self._feature = data, stored, feature
        self._sound: Sound | None = None
        self._is_started = False
        self.was_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Without FFmpeg's handle, which is an address in this process."""
        return AudioDecoder, (self._data, self._hf_encoded, self._feature), {"_sound": self._sound}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or vars(self).get("_is_started", True):
            raise AttributeError(name)
        try:
            self._start()
        except (RuntimeError, ValueError) as error:
            raise self._feature.undecodable(self._hf_encoded, error) from error
        return getattr(self, name)

    def __getitem__(self, key: str) -> Any:
        if key not in Sound._fields:
            return super().__getitem__(key)
        self.was_read = True
        try:
            return getattr(self.decode_now(), key)
        except (RuntimeError, ValueError) as error:
            raise self._feature.undecodable(self._hf_encoded, error) from error

    def decode_if_lossless(self) -> None:
        feature = self._feature
        if self._sound is None and feature.stream_index is None and feature.num_channels is None:
            self._sound = read_lossless_sound(self._data, feature.sampling_rate)

    def decode_now(self) -> Sound:
        self.decode_if_lossless()
        if self._sound is None:
            self._start()
            self._sound = Sound(super().__getitem__("array"), super().__getitem__("sampling_rate"))
        return self._sound

    def _start(self) -> None:
        if not self._is_started:
            feature = self._feature
            super().__init__(
                self._data,
                stream_index=feature.stream_index,
                sample_rate=feature.sampling_rate,
                num_channels=feature.num_channels,
            )
            self._is_started = True
            self.metadata.path = self._hf_encoded["path"]
