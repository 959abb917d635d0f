"""Decides which samples count: those that pass the filter, and have what `missing` asks for."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from .._columns.chunk import Chunk, Decoder
from .._columns.encode import spread
from .._columns.selection import Selection
from .._columns.side import Match
from .._columns.types import JSON, NULL, is_media
from .._errors import OR_SKIP, SampleError, SchemaError, WebDatasetError, logger
from .._options import OnError
from .._storage.local import write_atomically
from .._tar.buffers import Mask
from .._tar.keys import KEY
from .._tar.members import names_text
from .filter import Filter
from .sides import Sides

VERDICT_VERSION = 1
_FACTS = ("cause", "remedy", "key", "member", "offset")


class Verdict(NamedTuple):
    kept: Mask
    problems: dict[int, WebDatasetError]
    """Samples that could not be judged. They count, and follow `on_error` when they are read."""

    @staticmethod
    def join(verdicts: Sequence["Verdict"]) -> "Verdict":
        problems: dict[int, WebDatasetError] = {}
        first = 0
        for verdict in verdicts:
            problems |= {first + sample: error for sample, error in verdict.problems.items()}
            first += len(verdict.kept)
        return Verdict(np.concatenate([np.empty(0, bool), *(v.kept for v in verdicts)]), problems)

    def kept_problems(self, first: int = 0) -> dict[int, WebDatasetError]:
        """The problems by their number among the kept samples, which starts at `first`."""
        numbers = first - 1 + self.kept.cumsum() if self.problems else self.kept
        return {int(numbers[sample]): error for sample, error in self.problems.items()}


@dataclass(frozen=True)
class Required:
    """What a sample must have: these columns, and a row in each side that replaces nothing."""

    selection: Selection
    columns: Sequence[str]

    def lacking(self, decoder: Decoder, matches: Sequence[Match]) -> Iterator[tuple[Mask, str]]:
        """For each thing that is required: the samples that lack it, and the words for an error.

        A value that cannot be decoded is not lacking. Its sample is among the decoder's problems.
        """
        samples = decoder.samples
        for match in (match for match in matches if not match.replaces):
            lacks = np.ones(len(samples), bool)
            lacks[match.samples_with()] = lacks[list(decoder.problems)] = False
            yield lacks, f"no row in {match.found[0].side.title}"
        for name in self.columns:
            lacks, what = ~self.selection.complete(samples, [name]), "member"
            if self.selection.feed(name).lifts:
                lacks, what = ~decoder.has_value(name), "value"
                lacks[list(decoder.problems)] = False
            for match in (match for match in matches if name in match.columns):
                lacks[match.samples_with(match.columns[name])] = False
            yield lacks, f"no {what} for the column {name!r}"


@dataclass(frozen=True, eq=False)
class Judge:
    filter: Filter | None
    required: Required | None
    tested: Selection
    """The members that have to be read, under the names by which they are tested or matched."""
    in_sides: Sequence[Mapping[str, str]]
    """For each join, the filter's names that it answers, each as it is called there."""
    settings: Sequence[object]
    """All in the options that a verdict depends on. Kept verdicts are named after its `repr`."""
    on_error: OnError
    calls_users_code: bool
    """Whether a function in `decoders` may have a say, which could be edited unnoticed."""

    @property
    def reads_members(self) -> bool:
        return bool(self.tested.feeds)

    @property
    def reads_sides(self) -> bool:
        return any(self.in_sides) or bool(self.required and self.in_sides)

    @property
    def needs_only_names(self) -> bool:
        """Whether the names of the members decide, which is too quick to be worth keeping."""
        return not (self.filter or self.reads_members or self.reads_sides)

    @property
    def needs_only_side(self) -> bool:
        """Whether a sample can be judged by its row of the one side table, without the shard.

        A filter on `__key__` cannot be, since the row may name a member in place of the key.
        """
        tests_key = bool(self.filter and KEY in self.filter.names)
        needs_shard = self.reads_members or tests_key or (self.required and self.required.columns)
        return self.reads_sides and len(self.in_sides) == 1 and not needs_shard

    def verdict(self, chunk: Chunk, sides: Sides) -> Verdict:
        """The compressed members of the chunk must have been inflated already."""
        decoder = Decoder(chunk, self.tested)
        matches = sides.matches(decoder) if self.reads_sides else []
        kept = np.ones(len(chunk.samples), bool)
        for lacks, _ in self.required.lacking(decoder, matches) if self.required else ():
            kept &= ~lacks
        passes = self._passes(self.filter, decoder, matches) if self.filter else kept.copy()
        problems = {sample: error for sample, error in decoder.problems.items() if kept[sample]}
        passes[list(problems)] = True
        return Verdict(kept & passes, problems)

    def _passes(self, filter_: Filter, decoder: Decoder, matches: Sequence[Match]) -> Mask:
        arrays = {name: self._array(filter_, name, decoder, matches) for name in filter_.names}
        if all(array is not None for array in arrays.values()):
            passes = filter_.quick_verdicts(arrays)
            if passes is not None:
                return passes
        columns = {name: self._values(name, decoder, matches) for name in filter_.names}
        passes, reasons = filter_.verdicts(columns)
        for sample, reason in reasons.items():
            remedy = f"Compare with a value of the same type, repair the sample, {OR_SKIP}"
            error = SchemaError(reason, remedy, key=decoder.samples.key(sample))
            decoder.problems.setdefault(sample, error)
        return passes

    def _array(
        self, filter_: Filter, name: str, decoder: Decoder, matches: Sequence[Match]
    ) -> pa.Array | None:
        """The fast path of `_values`, for a name that one member or one side table answers."""
        samples = decoder.samples
        if name == KEY:
            return names_text(samples.keys)
        answers = [
            (each.samples, *each.side.column(entries[name], each.rows))
            for match, entries in zip(matches, self.in_sides, strict=False)
            for each in (match.found if name in entries else ())
        ]
        if any(is_media(type_) for _, _, type_ in answers):
            raise cannot_test_media(name)
        if name in (self.tested.feeds or ()):
            if not (quick := filter_.only_compares and decoder.quick_values(name)):
                return None
            answers.append((samples.owner[quick.rows], quick.array, quick.type))
        (owners, array, type_), *others = answers
        is_plain = type_ not in (NULL, JSON) and not isinstance(type_, dict | list)
        return spread(array, owners, len(samples)) if is_plain and not others else None

    def _values(self, name: str, decoder: Decoder, matches: Sequence[Match]) -> list[Any]:
        if name == KEY:
            return list(names_text(decoder.samples.keys).to_pylist())
        is_own = name in (self.tested.feeds or ())
        values = decoder.by_sample(name) if is_own else [None] * len(decoder.samples)
        for match, entries in zip(matches, self.in_sides, strict=False):
            for side, samples, rows in match.found if name in entries else ():
                joined = side.values(entries[name], rows)
                for sample, value in zip(samples.tolist(), joined, strict=True):
                    values[sample] = values[sample] if value is None else value
        return values


def cannot_test_media(name: str) -> SchemaError:
    remedy = "Filter by what is known of it, or call `filter` on the dataset"
    return SchemaError(f"filters cannot test {name!r}: it is media", remedy)


def read_verdict(path: Path) -> Verdict | None:
    """None if the file is absent or damaged."""
    try:
        stored = json.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        return None
    bits = np.frombuffer(bytes.fromhex(stored["kept"]), np.uint8)
    problems: dict[int, WebDatasetError] = {
        int(sample): (SchemaError if is_misfit else SampleError)(**facts)
        for sample, (is_misfit, facts) in stored["problems"].items()
    }
    return Verdict(np.unpackbits(bits, count=stored["count"]).view(bool), problems)


def keep_verdict(path: Path, verdict: Verdict) -> None:
    """Version 1 is JSON, compressed with zlib for the sake of its checksum."""
    stored = {
        "version": VERDICT_VERSION,
        "count": len(verdict.kept),
        "kept": np.packbits(verdict.kept).tobytes().hex(),  # One bit for each sample.
        "problems": {
            sample: [isinstance(error, SchemaError), {n: getattr(error, n) for n in _FACTS}]
            for sample, error in verdict.problems.items()
        },
    }
    try:
        with write_atomically(path) as file:
            file.write(zlib.compress(json.dumps(stored).encode()))
    except OSError as error:
        logger.warning("Cannot keep which samples of a shard pass the filter: %s", error)
