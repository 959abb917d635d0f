"""Work that is done ahead, or on threads, changes no result."""

import numpy as np
import PIL.Image
import pytest

from tests.support import image_bytes, keys, ours, sound_bytes, text_members, write_tar
from webdataset_builder import SampleError
from webdataset_builder._hf.chain import buffer
from webdataset_builder._hf.features import media


@pytest.mark.parametrize("format", [None, "arrow", "numpy"])
def test_a_batch_that_an_error_cut_short_comes_after_the_resume(tmp_path, format):
    members = dict(text_members(20)) | {"000013.json": b"{"}
    shard = write_tar(tmp_path / "a.tar", members)
    stream = ours(shard, streaming=True).with_format(format)
    with pytest.raises(SampleError):
        list(stream.iter(8))
    resumed = ours(shard, streaming=True, on_error="skip")
    resumed.load_state_dict(stream.state_dict())
    assert [row["cls"] for row in resumed] == [8, 9, 10, 11, 12, *range(14, 20)]


def test_sound_is_decoded_ahead_only_for_a_loop_that_reads_it(tmp_path):
    members = {f"{number:02d}.flac": sound_bytes(number) for number in range(40)}
    stream = ours(write_tar(tmp_path / "a.tar", members), streaming=True, num_threads=1)
    unread = [row["flac"] for row in stream]
    assert not any(sound._items for sound in unread)
    read = [(row["flac"].nbytes > 0, row["flac"]["array"]) for row in stream]
    assert [was_ahead for was_ahead, _ in read[::39]] == [False, True]
    np.testing.assert_array_equal([array for _, array in read], [s["array"] for s in unread])


def test_lossless_sound_never_starts_ffmpeg(tmp_path):
    members = {f"{number}.flac": sound_bytes(number, 20_000) for number in range(9)}
    stream = ours(write_tar(tmp_path / "a.tar", members), streaming=True, num_threads=2)
    for rows in stream, stream.map(dict, features=stream.features):
        sounds = [row["flac"] for row in rows if len(row["flac"]["array"])]
        assert [sound._is_started for sound in sounds] == [False] * 9


@pytest.mark.parametrize("format", [None, "numpy"])
def test_cached_rows_on_threads_equal_rows_by_index(tmp_path, format):
    members = {f"{number:02d}.png": image_bytes(number, (64, 64)) for number in range(12)}
    members["11.png"] = members["11.png"][:5000]
    dataset = ours(write_tar(tmp_path / "a.tar", members), num_threads=2).with_format(format)
    dataset, rows = dataset.select([3, 1, 4, 0, 5, 9, 11, 2]), []
    with pytest.raises(SampleError, match=r"11\.png"):
        rows.extend(dataset)
    assert keys(rows) == ["03", "01", "04", "00", "05", "09"]
    np.testing.assert_array_equal([r["png"] for r in rows], [dataset[n]["png"] for n in range(6)])


@pytest.mark.parametrize("buffer_size", [1, 2, 7, 100])
def test_a_shuffle_buffer_gives_one_order_in_pieces_of_any_size(tmp_path, monkeypatch, buffer_size):
    stream = ours(write_tar(tmp_path / "a.tar", text_members(30)), streaming=True)
    shuffled = stream.shuffle(seed=0, buffer_size=buffer_size)
    order = keys(shuffled)
    assert sorted(order) == keys(stream)
    assert (order == keys(stream)) == (buffer_size == 1)
    monkeypatch.setattr(buffer, "PAGE_SIZE", 1)
    assert keys(shuffled) == order


def test_huge_images_of_few_bytes_are_not_decoded_ahead(tmp_path, streaming, monkeypatch):
    """Each takes 256 MB once it is decoded. This one has that size, and no pixels."""
    decoded = []

    def open_image(*_):
        decoded.append(PIL.Image.new("RGB", (1, 1)))
        decoded[-1]._size = 8192, 8192
        return decoded[-1]

    monkeypatch.setattr(media, "open_image", open_image)
    shard = write_tar(tmp_path / "a.tar", {f"{n}.png": bytes(8000) for n in range(256)})
    rows = ours(shard, streaming=streaming, num_threads=8)
    assert [len(decoded) for _ in rows] == list(range(1, 257))
