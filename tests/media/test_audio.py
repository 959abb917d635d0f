import io

import numpy as np
import pytest
import soundfile
from torchcodec.decoders import AudioDecoder

from tests.support import sound_bytes
from webdataset_builder._media.audio import read_lossless_sound, read_sound, write_sound


@pytest.mark.parametrize("channels", [1, 2, 3])
@pytest.mark.parametrize(
    "kind",
    [
        "WAV PCM_U8",
        "WAV PCM_16",
        "WAV PCM_24",
        "WAV PCM_32",
        "WAV FLOAT",
        "FLAC PCM_24",
        "AIFF PCM_16",
    ],
)
def test_lossless_sound_is_torchcodecs(kind, channels):
    file, (format, subtype) = io.BytesIO(), kind.split()
    wave = np.random.default_rng(0).uniform(-1, 1, (4000, channels))
    soundfile.write(file, wave, 8000, subtype, format=format)
    expected = AudioDecoder(file.getvalue()).get_all_samples().data.numpy().mean(axis=0)
    sound = read_lossless_sound(file.getvalue(), None)
    np.testing.assert_array_equal(sound.array, expected, strict=True)


@pytest.mark.parametrize(
    ("data", "rate"),
    [(sound_bytes(format="OGG"), None), (sound_bytes(), 8000), (b"noise", None)],
    ids=["lossy", "resampled", "unknown"],
)
def test_other_sound_is_left_to_torchcodec(data, rate):
    assert read_lossless_sound(data, rate) is None


def test_resampling_keeps_the_tone():
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    sound = read_sound(io.BytesIO(write_sound(tone(16_000), 16_000)), 8000)
    np.testing.assert_allclose(sound.array[100:-100], tone(8000)[100:-100], atol=1e-3)
