"""What a load must give, worked out one sample at a time with `tarfile`."""

import gzip
import io
import json
import operator
import re
import tarfile
import zlib
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import groupby

import numpy as np
import PIL.Image

from tests.differential.cases import FIELDS, FRAMES, SIDE_COLUMNS
from webdataset_builder import SampleError, ShardError

OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "!=": operator.ne,
    "in": lambda value, values: value in values,
    "not in": lambda value, values: value not in values,
}
DECODERS = {
    "cls": int,
    "txt": bytes.decode,
    "gz": lambda data: gzip.decompress(data).decode(),
    "json": json.loads,
    "npy": lambda data: np.load(io.BytesIO(data)),
    "bin": bytes,
}
CORRUPT_IMAGE = object()


def outcomes(case, base):
    """In the order of the shards: each row, or the class of the error that stands in its place."""
    for name, data in case.tars.items():
        samples, is_damaged = _samples(data)
        for key, members in samples:
            try:
                row = _row(case, key, members)
            except (ValueError, EOFError):
                yield SampleError
            else:
                yield from [row | {"__key__": key, "__url__": f"{base}/{name}"}] if row else []
        if is_damaged:
            yield ShardError


def plain(value):
    """A short value that `==` can compare. An absent key and a None are the same."""
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items() if each is not None}
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, PIL.Image.Image):
        return value.mode, value.size, plain(value.tobytes())
    return f"bytes {zlib.crc32(value)}" if isinstance(value, bytes) else value


def _samples(data):
    members, end = [], 0
    with suppress(tarfile.ReadError), tarfile.open(fileobj=io.BytesIO(data), mode="r:") as tar:
        for member in tar:
            key, field = re.fullmatch(r"((?:.*/)?[^.]+)\.(.*)", member.name).groups()
            members.append(
                (key, field, data[member.offset_data : member.offset_data + member.size])
            )
            end = tar.offset
    samples = [
        (key, {field: content for _, field, content in run})
        for key, run in groupby(members, operator.itemgetter(0))
    ]
    # `tarfile` takes most damage for the end of the archive, so we look for the real end marker.
    is_damaged = data[end : end + 1024] != bytes(1024)
    # The last sample before damage may lack members.
    return samples[:-1] if is_damaged else samples, is_damaged


def _row(case, key, members):
    """None for a sample that does not count. Raises ValueError for a bad one."""
    options, side = case.options, case.side_rows.get(key, {})
    if "filters" in options and not _passes(options["filters"], members, side | {"__key__": key}):
        return None
    columns = options.get("columns", [*FIELDS, *FRAMES])
    columns = columns if isinstance(columns, dict) else {name: name for name in columns}
    # With a join, only a side row and the columns that the user named are required.
    required = [] if case.side_rows and "columns" not in options else list(columns)
    if case.side_rows and not set(columns.values()) & set(SIDE_COLUMNS):
        columns = columns | {name: name for name in SIDE_COLUMNS}
    if options.get("missing", "null") != "null":
        is_unmatched = case.side_rows and not side
        if is_unmatched or not all(_has(columns[name], members, side) for name in required):
            if options["missing"] == "raise":
                raise ValueError(f"{key} is incomplete")
            return None
    return {name: _value(source, members, side) for name, source in columns.items()}


def _passes(filters, members, known):
    def holds(name, operation, wanted):
        value = _value(name, members, known)
        return operation == "not in" if value is None else OPERATORS[operation](value, wanted)

    # Every term is evaluated, since a sample that one term cannot read is a bad one.
    verdicts = [[holds(*term) for term in terms] for terms in filters]
    return any(map(all, verdicts))


def _has(source, members, side):
    if source.startswith("json."):
        return _value(source, members, side) is not None
    return any(fnmatchcase(name, each) for name in members | side for each in source.split(";"))


def _value(source, members, known):
    if source in known:
        return known[source]
    if "*" in source:
        fields = [field for field in members if fnmatchcase(field, source)]
        fields.sort(key=lambda field: int(re.search(r"\d+", field)[0]))
        return [_decoded(field, members[field]) for field in fields] or None
    if source.startswith("json."):
        lifted = (_lifted(path, members) for path in source.split(";"))
        return next((value for value in lifted if value is not None), None)
    fields = [field for field in members if field in source.split(";")]
    return _decoded(fields[0], members[fields[0]]) if fields else None


def _lifted(path, members):
    value = json.loads(members.get("json", "null"))
    for name in path.split(".")[1:]:
        value = (value or {}).get(name)
    return value


def _decoded(field, data):
    suffix = field.rpartition(".")[2]
    if suffix in DECODERS:
        return DECODERS[suffix](data)
    try:
        return PIL.Image.open(io.BytesIO(data))
    except OSError:
        return CORRUPT_IMAGE
