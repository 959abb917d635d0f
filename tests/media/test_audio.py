import io

import numpy as np
import pytest
import soundfile
from torchcodec.decoders import AudioDecoder

import webdataset_builder
from tests.media.flawed import FRAMES, LENGTH_FIELDS, SAMPLES, WAVE, piped, sound, stating
from tests.support import sound_bytes
from webdataset_builder._media import audio
from webdataset_builder._media.audio import (
    FRAMES_AT_ONCE,
    Cutter,
    Stretch,
    for_ffmpeg,
    read_lossless_sound,
    read_sound,
    write_sound,
)
from webdataset_builder._media.resize import Draw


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
    result = read_lossless_sound(file.getvalue(), None)
    np.testing.assert_array_equal(result.mono(), expected, strict=True)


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

    result = read_sound(write_sound(tone(16_000), 16_000)).converted(8000)
    np.testing.assert_allclose(result.mono()[100:-100], tone(8000)[100:-100], atol=1e-3)


def by_ffmpeg(data):
    return AudioDecoder(data).get_all_samples().data.numpy().mean(axis=0)


def assert_both_readers_give(data, expected):
    np.testing.assert_array_equal(read_sound(data).mono(), expected, strict=True)
    np.testing.assert_array_equal(read_lossless_sound(data, None).mono(), expected, strict=True)


def assert_refused(data):
    assert read_lossless_sound(data, None) is None
    with pytest.raises(ValueError, match="install torchcodec"):
        read_sound(data)


@pytest.mark.parametrize("length", [0, -1, 0x7FFFF000])
@pytest.mark.parametrize("format", [name for name in LENGTH_FIELDS if name != "FLAC"])
def test_a_length_that_was_never_filled_in(format, length):
    assert_both_readers_give(stating(format, length), SAMPLES)


@pytest.mark.parametrize("format", ["wav", "wav -rf64 always", "flac", "aiff", "w64", "au", "caf"])
def test_sound_that_was_written_to_a_pipe(format):
    assert_both_readers_give(piped(f"-f {format}"), SAMPLES)


@pytest.mark.parametrize("format", LENGTH_FIELDS)
def test_a_length_that_is_too_small(format):
    data = stating(format, 4000)
    assert_both_readers_give(data, SAMPLES)
    np.testing.assert_array_equal(by_ffmpeg(for_ffmpeg(data)), SAMPLES)


@pytest.mark.parametrize("frames", [0, FRAMES - 1])
@pytest.mark.parametrize("tag", [b"", b"ID3\3\0\0\0\0\1\0" + bytes(128)], ids=["bare", "tagged"])
def test_flac_is_read_past_its_stated_length(frames, tag):
    assert_both_readers_give(tag + stating("FLAC", frames), SAMPLES)


def test_what_follows_the_sound_is_no_sound():
    info = b"LIST\x10\0\0\0INFOINAM\4\0\0\0abc\0"
    assert_both_readers_give(sound("WAV") + info, SAMPLES)
    assert_both_readers_give(sound("WAV", WAVE[:0]) + info, SAMPLES[:0])
    for trailer in b"TAG" + bytes(125), b"ID3\3" + 40 * b"x", bytes(512), info[:-3], b"\n":
        assert_both_readers_give(sound("WAV") + trailer, SAMPLES)
    assert_both_readers_give(sound("FLAC") + b"TAG" + bytes(125), SAMPLES)
    marker = b"junk" + bytes(12) + (64).to_bytes(8, "little") + b"x" * 40
    assert_both_readers_give(sound("W64") + marker, SAMPLES)


def test_silence_is_not_taken_for_chunks():
    silent = sound("WAV", 0 * WAVE)
    assert_both_readers_give(silent[:40] + bytes(4) + silent[44:], 0 * np.abs(SAMPLES))


@pytest.mark.parametrize("format", LENGTH_FIELDS)
def test_a_cut_inside_a_frame_is_refused_as_by_ffmpeg(format):
    data = sound(format)[:-1001]
    with pytest.raises(RuntimeError):
        by_ffmpeg(data)
    assert_refused(data)


def test_a_cut_between_frames_is_read_as_by_ffmpeg():
    data = sound("WAV")[:-1000]
    assert_both_readers_give(data, by_ffmpeg(data))


def test_a_short_or_empty_result_is_refused():
    assert_refused(sound("WAV")[:44])
    assert_refused(stating("FLAC", -1))
    for format in "FLAC", "OGG", "MP3":
        assert_refused(2 * sound(format))


@pytest.mark.parametrize("arguments", ["-q:a 4 -f mp3", "-f mp3", "-c:a libvorbis -f ogg"])
def test_lossy_sound_without_a_length_is_read_to_its_end(arguments):
    loud_then_silent = WAVE * (np.arange(FRAMES) < 4000)[:, None]
    data = piped(arguments, loud_then_silent)
    np.testing.assert_allclose(read_sound(data).mono(), by_ffmpeg(data), atol=1e-3)


@pytest.mark.parametrize("subtype", ["ULAW", "IMA_ADPCM"])
def test_an_unfinished_wav_that_is_not_pcm(subtype):
    whole = read_sound(sound("WAV", subtype=subtype)).mono()
    mended = read_sound(stating("WAV", 0, subtype)).mono()
    np.testing.assert_array_equal(mended, whole)
    assert len(whole) >= FRAMES


@pytest.mark.parametrize("format", [*LENGTH_FIELDS, "OGG", "MP3", "NIST", "VOC"])
def test_whole_sound_is_what_soundfile_reads(format):
    for frames in 1001, 1152, 1700, FRAMES:
        data = sound(format, WAVE[:frames])
        expected = soundfile.read(io.BytesIO(data), dtype="float32")[0].mean(axis=1)
        np.testing.assert_allclose(read_sound(data).mono(), expected, atol=1e-6)


@pytest.mark.parametrize("format", ["WAV", "FLAC"])
def test_sound_that_is_longer_than_a_block(format):
    wave = np.resize(WAVE[:, 0], FRAMES_AT_ONCE + 5)
    result = read_lossless_sound(sound(format, wave), None)
    np.testing.assert_array_equal(result.mono() * 32768, wave)


def test_an_mp3_that_is_cut_short_is_refused_by_both_readers():
    whole = sound("MP3")
    assert for_ffmpeg(whole) == whole
    for read in read_sound, for_ffmpeg:
        with pytest.raises(ValueError, match=f"of the {FRAMES} samples that its header states"):
            read(whole[: len(whole) // 3])


@pytest.mark.parametrize("format", ["WAV", "FLAC", "OGG"])
@pytest.mark.parametrize("rate", [None, 8000, 22_050])
def test_a_stretch_is_a_slice_of_the_whole(format, rate, monkeypatch):
    data = sound(format)
    whole = read_sound(data).converted(rate)
    count = round(0.2 * whole.sampling_rate)
    spare = whole.samples.shape[1] - count
    if format != "OGG":
        monkeypatch.delattr(audio, "read_sound")  # Seeking is enough.
    for seed, crop in enumerate(["start", "center", *["random"] * 5]):
        draw = Draw(str(seed))
        start = {"start": 0, "center": spare // 2}.get(crop, int(draw.start(crop) * spare))
        found = Cutter(Stretch(0.2, crop), draw, rate, None).from_file(data).samples
        np.testing.assert_allclose(found, whole.samples[:, start : start + count], atol=1e-5)


def test_a_stretch_is_padded_and_never_trusts_a_wrong_length():
    cutter = Cutter(Stretch(2, "center"), Draw(""), None, 1)
    np.testing.assert_array_equal(
        cutter.from_file(sound("FLAC")).samples, [np.pad(SAMPLES, (0, 12_000))]
    )
    cutter = Cutter(Stretch(0.1, "center"), Draw(""), None, 1)
    for data in stating("WAV", 0), stating("WAV", 4000), stating("FLAC", 0):
        np.testing.assert_array_equal(cutter.from_file(data).samples, [SAMPLES[9200:10_800]])
    with pytest.raises(ValueError, match="torchcodec"):
        cutter.from_file(sound("FLAC")[:-1001])


@pytest.mark.parametrize(
    "keywords",
    [
        *({"duration": d} for d in (0, -1, True, "1", 1e9)),
        {"crop": "start"},
        {"duration": 1, "crop": None},
    ],
)
def test_bad_keywords_are_refused(keywords):
    with pytest.raises(ValueError, match=r"duration must|crop must"):
        webdataset_builder.Audio(**keywords)
