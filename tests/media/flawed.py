"""Sounds and images with the flaws that real writers leave."""

import io
import struct
import subprocess
import zlib

import numpy as np
import PIL.Image
import soundfile

from tests.support import image_bytes

FRAMES, RATE = 20_000, 16_000
WAVE = np.random.default_rng(0).integers(-9000, 9000, (FRAMES, 2), np.int16)
SAMPLES = (WAVE.astype(np.float32) / 32768).mean(axis=1)

# Where each format states its length: after which tag, how far after it, and in which layout.
LENGTH_FIELDS = {
    "WAV": (b"data", 4, "<I"),
    "WAVEX": (b"data", 4, "<I"),
    "RF64": (b"ds64", 16, "<Q"),
    "AIFF": (b"SSND", 4, ">I"),
    "W64": (b"data", 16, "<Q"),
    "AU": (b".snd", 8, ">I"),
    "CAF": (b"data", 4, ">Q"),
    "FLAC": (b"fLaC", 22, ">I"),
}


def sound(format, wave=WAVE, subtype=None):
    out = io.BytesIO()
    soundfile.write(out, wave, RATE, subtype, format=format)
    return out.getvalue()


def stating(format, length, subtype=None):
    """A whole sound whose header states another length. -1 sets every bit."""
    data, (tag, distance, layout) = bytearray(sound(format, subtype=subtype)), LENGTH_FIELDS[format]
    length %= 256 ** struct.calcsize(layout)
    struct.pack_into(layout, data, data.index(tag) + distance, length)
    return bytes(data)


def piped(arguments, wave=WAVE):
    """As FFmpeg writes to a pipe, where it cannot go back to fill in the length."""
    command = ["ffmpeg", "-v", "error", "-i", "-", *arguments.split(), "-"]
    return subprocess.run(command, input=sound("WAV", wave), capture_output=True, check=True).stdout


def exif(*entries, count=None, header=b"II*\0\x08\0\0\0"):
    """Entries are a tag, a type, a count and four bytes of value."""
    table = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return header + struct.pack("<H", count or len(entries)) + table + bytes(4)


TURNED = (0x0112, 3, 1, b"\6")
# Each flawed block, and whether its orientation can be read.
FLAWED_EXIF = {
    "not TIFF": (b"no TIFF header here", False),
    "cut in its header": (b"II*\0\x08", False),
    "table beyond the end": (exif(TURNED, header=b"II*\0\xff\xff\0\0"), False),
    "too many entries": (exif(TURNED, count=500), True),
    "text for a number": (exif(TURNED, (0x011A, 2, 3, b"72")), True),
    "a number for text": (exif(TURNED, (0x010F, 11, 1, b"\0\0\x80\x3f")), True),
    "one byte of resolution": (exif(TURNED, (0x011A, 7, 1, b"H"), (0x0128, 3, 1, b"\2")), True),
    "GPS table beyond the end": (exif(TURNED, (0x8825, 4, 1, b"\xff\xff")), True),
    "text for a table": (exif(TURNED, (0x8769, 2, 3, b"ab")), True),
    "orientation 9": (exif((0x0112, 3, 1, b"\x09")), False),
}


def with_exif(format, block, **options):
    if format != "PNG":
        # WebP's writer drops this prefix, and JPEG's needs it.
        data = image_bytes(format=format, exif=b"Exif\0\0" + block, **options)
    else:
        data, chunk = image_bytes(**options), b"eXIf" + block
        chunk = struct.pack(">I", len(block)) + chunk + struct.pack(">I", zlib.crc32(chunk))
        data = data[:33] + chunk + data[33:]
    assert block in data
    return data


def pixels(format, is_turned):
    """What `with_exif` should decode to."""
    stored = np.asarray(PIL.Image.open(io.BytesIO(image_bytes(format=format))))
    return np.rot90(stored, -1) if is_turned else stored


def many_band_tiff(bands=13):
    """A valid TIFF of 2 by 2 pixels, with as many bands as a satellite's."""
    data = bytes(range(4 * bands))
    tags = {256: 2, 257: 2, 258: 8, 259: 1, 262: 1, 273: 8, 277: bands, 278: 2, 279: len(data)}
    header = b"II*\0" + struct.pack("<I", 8 + len(data)) + data
    return exif(*((tag, 3, 1, struct.pack("<H", n)) for tag, n in tags.items()), header=header)
