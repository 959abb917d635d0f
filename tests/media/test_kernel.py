"""The kernel gives Pillow's pixels or declines, and touches no memory but its target."""

import threading

import numpy as np
import pytest

from tests.media.test_image import IMAGES, jpeg, turned
from tests.media.test_resample import BILINEAR, resize, saved, smooth
from tests.support import image_bytes, ours, write_tar
from webdataset_builder import Image, SampleError
from webdataset_builder._media.image import open_image
from webdataset_builder._media.jpeg import DECLINED, DONE, Job, run_jobs
from webdataset_builder._media.resize import Draw

kernel = pytest.importorskip("webdataset_builder._media.kernel", exc_type=ImportError)

KINDS = [
    *({"subsampling": n} for n in range(3)),
    {"mode": "L"},
    {"progressive": True},
    {"optimize": True, "quality": 100},
    {"restart_marker_blocks": 3},
]
UNTOUCHED = 77


def pillows(data, job):
    image = open_image(data, job.jpeg.mode)
    pixels = np.asarray(image.resize(job.geometry.size, BILINEAR, job.geometry.corners), int)
    return pixels[:, ::-1] if job.geometry.is_mirrored else pixels


def written(job, is_planar=False):
    """None if the kernel declines. The target has a frame, which must stay as it is."""
    shape = np.add(np.atleast_3d(np.empty(job.shape)).shape, (2, 8, 0))
    framed = np.full(shape, UNTOUCHED, np.uint8)
    framed = framed.transpose(2, 0, 1).copy().transpose(1, 2, 0) if is_planar else framed
    target = framed[1:-1, 4:-4]
    pixels = target.reshape(job.shape).copy() if all(run_jobs([job], [target])) else None
    target[:] = UNTOUCHED
    assert (framed == UNTOUCHED).all()
    return pixels


def drawn_case(rng):
    """A JPEG of noise, in which a misplaced pixel shows, and a mode."""
    size = rng.choice([1, 2, 3, 7, 8, 16, 17, 33, 50, 131], 2).tolist()
    data = jpeg(size, exif=turned(int(rng.integers(1, 9))), **rng.choice(KINDS))
    return data, rng.choice([None, "RGB", "L"])


def test_pixels_of_whole_images_are_pillows():
    rng = np.random.default_rng(0)
    for n in range(300):
        data, mode = drawn_case(rng)
        pixels = written(Job.of(data, mode, None, Draw("")), n % 2)
        np.testing.assert_array_equal(pixels, open_image(data, mode), strict=True)


def test_pixels_of_boxes_are_within_a_level_of_pillows():
    rng = np.random.default_rng(0)
    for n in range(600):
        data, mode = drawn_case(rng)
        size = rng.choice([5, 6, 7, 8, 9, 16, 31, 70], 2).tolist()
        wanted = resize(size, ["center", "random", None][n % 3], flip=True)
        job = Job.of(data, mode, wanted, Draw(str(n)))
        # Pillow makes a grey before it filters, which is one more rounding.
        most = 1 + (job.jpeg.stored_mode == "RGB" and mode == "L")
        assert np.abs(written(job, n % 2) - pillows(data, job)).max() <= most, n


@pytest.mark.filterwarnings("ignore")
def test_pixels_of_mutated_files_are_pillows_or_declined():
    rng, done = np.random.default_rng(0), 0
    image = smooth((131, 107))
    files = [saved(image.convert(kind.get("mode", "RGB")), **kind) for kind in KINDS]
    for n in range(4000):
        data = bytearray(files[n % len(files)])
        for _ in range(rng.integers(1, 4)):
            at = rng.integers(rng.choice([data.find(b"\xff\xda") + 14, len(data)]))
            new = [rng.bytes(1), bytes([rng.integers(5)]), b"\xff" + rng.bytes(1), b""][n % 4]
            data[at : at + rng.choice([len(new), 1, 9])] = new
        data = bytes(data[: rng.integers(len(data))] if n % 50 == 0 else data)
        # At 32 the decoder shrinks, and misses the fine grating that a spoilt quantizer can make.
        wanted, most = [(None, 0), (resize(24, "random", flip=True), 1), (resize(32), 2)][n % 3]
        job = Job.of(data, None, wanted, Draw(str(n)))
        if job and np.prod(job.jpeg.size) < 1e6 and (pixels := written(job)) is not None:
            done += 1
            assert np.abs(pixels - pillows(data, job)).mean() <= most, n
    assert 100 < done < 2000


def outcome(data, box=(0, 0, 8, 8), size=4):
    target = np.empty((size, size, 3), np.uint8)
    return kernel.decode([(data, target, box, 1, np.inf)])[0]


def test_what_is_in_doubt_is_declined():
    whole, progressive = jpeg((64, 64)), jpeg((64, 64), progressive=True)
    scan = whole.index(b"\xff\xda")
    doubtful = {
        "nothing": b"",
        "PNG": IMAGES["PNG"],
        "CMYK": IMAGES["CMYK"],
        "stored as RGB": IMAGES["stored as RGB"],
        "cut off below the box": whole[:-50],
        "a marker below the box": whole[:-50] + b"\xff\xc0" + whole[-50:],
        "a scan that ends early": whole[: scan + 20] + b"\xff\xd9",
        "a missing scan": progressive[: progressive.rindex(b"\xff\xda")] + b"\xff\xd9",
    }
    assert outcome(whole) == outcome(progressive) == DONE
    assert [name for name, data in doubtful.items() if outcome(data) != DECLINED] == []
    assert outcome(whole, (0, 0, 65, 8)) == DECLINED
    assert outcome(whole, (0, 0, 64, 64), size=2) == DECLINED  # The filter would be too long.


@pytest.mark.parametrize(
    ("target", "box", "factor"),
    [
        *((np.empty(s, np.uint8), (0, 0, 8, 8), 1) for s in [(4, 4), (4, 4, 2), (0, 4, 3)]),
        (np.empty((4, 4, 3), int), (0, 0, 8, 8), 1),
        (np.broadcast_to(np.uint8(0), (4, 4, 3)), (0, 0, 8, 8), 1),
        *((np.empty((4, 4, 3), np.uint8), (n, 0, 8, 8), 1) for n in (-1, 9, np.nan)),
        (np.empty((4, 4, 3), np.uint8), (0, 0, 8, 8), 3),
    ],
)
def test_what_is_no_job_is_refused(target, box, factor):
    with pytest.raises(ValueError, match=r"a target is|a box is|a factor is|read-only"):
        kernel.decode([(jpeg(), target, box, factor, np.inf)])


def test_python_runs_during_a_call():
    targets = np.zeros((200, 256, 256, 3), np.uint8)
    data = jpeg((256, 256))
    jobs = [(data, target, (0, 0, 256, 256), 1, np.inf) for target in targets]
    thread = threading.Thread(target=kernel.decode, args=[jobs])
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(np.count_nonzero(targets[:, 0, 0, 0]))
    assert seen - {0, len(targets)}


@pytest.mark.parametrize("feature", [Image("RGB"), Image("RGB", size=9, crop="random", flip=True)])
def test_a_batch_holds_what_the_kernel_takes_and_what_it_leaves(tmp_path, feature):
    files = [image_bytes(n, (37, 21), "JPEG") for n in range(40)]
    files[5:40:7] = *(IMAGES[n] for n in ("CMYK", "grey", "stored as RGB", "orientation 3")), jpeg()
    files[20] = image_bytes(size=(37, 21))

    def stream(name):
        shard = write_tar(tmp_path / name, {f"{n}.jpg": data for n, data in enumerate(files)})
        return ours(shard, streaming=True).cast_column("jpg", feature)

    whole = stream("whole.tar")
    [batch] = whole.with_format("torch").iter(40)
    np.testing.assert_array_equal(batch["jpg"].permute(0, 2, 3, 1), [row["jpg"] for row in whole])
    files[30] = files[30][:-50]
    with pytest.raises(SampleError, match=r"(?s)30\.jpg.*truncated"):
        list(stream("cut.tar").with_format("torch").iter(40))
