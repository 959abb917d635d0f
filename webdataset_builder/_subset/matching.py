"""Finds samples among the keys of side data, and refuses keys that only nearly match."""

from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._columns.chunk import Decoder
from .._columns.lookup import Lookup, normal_keys
from .._columns.side import SPELL_ALIKE
from .._columns.types import Digits
from .._errors import OR_SKIP, SchemaError
from .._tar.buffers import Ints, Mask
from .._tar.members import name_text, names_text
from .._tar.samples import Samples


class Asked:
    """What the samples of a chunk are looked up by: their keys, or a value of each."""

    def __init__(self, samples: Samples, values: pa.LargeBinaryArray | None = None) -> None:
        self.samples, self._tries_members = samples, values is None
        self.texts = normal_keys(samples.keys if values is None else values)

    def rows_in(self, lookup: Lookup, title: str) -> Ints:
        """Each sample's row, or -1. A sample without one by its key is tried by its members."""
        samples, rows = self.samples, lookup.rows_of(self.texts)
        if self._tries_members and (rows < 0).any():
            members, names = self._members(rows < 0)
            by_name = lookup.rows_of(names)
            members, by_name = members[by_name >= 0], by_name[by_name >= 0]
            owners = samples.owner[members]
            rows[owners] = by_name
            for member in members[rows[owners] != by_name][:1]:
                cause = f"{title} has rows for two members of the sample"
                raise samples.blame(SchemaError(cause, "Keep one row for each sample"), member)
        return rows

    def of(self, chosen: Mask) -> pa.LargeBinaryArray:
        """All that some of the samples are looked up by."""
        texts = [self.texts.filter(chosen).drop_null()]
        return pa.concat_arrays(
            [*texts, self._members(chosen)[1]] if self._tries_members else texts
        )

    def _members(self, chosen: Mask) -> tuple[Ints, pa.LargeBinaryArray]:
        members = np.flatnonzero(chosen[self.samples.owner])
        return members, normal_keys(self.samples.members.names.take(members))


class NearMisses:
    """A key that is spelled a little differently on the two sides would lose its row unnoticed."""

    def __init__(self, lookup: Lookup, title: str, are_numbers: bool) -> None:
        self._lookup, self._title, self._are_numbers = lookup, title, are_numbers

    def refuse(self, asked: Asked, rows: Ints) -> None:
        """`rows` are those of the samples. A row that one of them has is meant for no other."""
        if not len(texts := asked.of(rows < 0)):
            return
        loose = _loose(texts)
        odd_rows, odd = self._odd
        guesses = [self._lookup.rows_of(loose), np.append(odd_rows, -1)[odd.rows_of(loose)]]
        if self._are_numbers or (rows >= 0).any():
            # A column of integers, or a spreadsheet, has no leading zeros.
            numbers = pc.replace_substring_regex(texts, r"^0+([0-9]+)$", r"\1")
            guesses.append(self._lookup.rows_of(numbers))
        for guess in guesses:
            for number in np.flatnonzero((guess >= 0) & ~np.isin(guess, rows))[:1]:
                key = name_text(self._lookup.take(guess[[number]])[0].as_py())
                shown = f"the number {key}" if self._are_numbers else repr(key)
                raise SchemaError(
                    f"{self._title} holds {shown}, which never matches the key "
                    f"{name_text(texts[number].as_py())!r}",
                    SPELL_ALIKE,
                )

    @cached_property
    def _odd(self) -> tuple[Ints, Lookup]:
        """The rows whose keys are not in their loose spelling, and that spelling of them."""
        rows, spellings, start = [np.empty(0, np.int64)], [], 0
        for chunk in self._lookup.strings.chunks:
            for at in range(0, len(chunk), 1 << 16):
                keys = chunk[at : at + (1 << 16)].cast(pa.large_binary())
                is_odd = np.array(pc.not_equal(loose := _loose(keys), keys))
                rows.append(start + at + np.flatnonzero(is_odd))
                spellings.append(loose.filter(is_odd))
            start += len(chunk)
        return np.concatenate(rows), Lookup(pa.chunked_array(spellings, pa.large_binary()))


def _loose(keys: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    text = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(names_text(keys))), "\\", "/")
    return normal_keys(text.cast(pa.large_binary()))


def texts_of(decoder: Decoder, name: str) -> pa.LargeBinaryArray:
    """Each sample's value as a key: text as it is, and an integer as its digits."""
    texts = decoder.by_sample(name)
    for sample, value in enumerate(texts):
        if isinstance(value, str):
            texts[sample] = value.encode(errors="backslashreplace")
        elif isinstance(value, int) and not isinstance(value, bool):
            texts[sample] = (value.text if isinstance(value, Digits) else str(value)).encode()
        elif value is not None and not isinstance(value, bytes):
            cause, texts[sample] = f"{name} = {value!r:.80} is no key to join by", None
            remedy = f"Join by text or an integer, repair the sample, {OR_SKIP}"
            error = SchemaError(cause, remedy, key=decoder.samples.key(sample))
            decoder.problems.setdefault(sample, error)
    return pa.array(texts, pa.large_binary())
