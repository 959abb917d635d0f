"""Values that inference did not see. Plain rows carry them; tables and tensors warn of them."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.compute as pc

from ..._columns.late import LATE, LateMedia, late_columns, late_keys, merged, unpack
from ..._columns.table import INFER_ALL
from ..._errors import SchemaError
from ..features.base import LISTS, leaves
from ..features.media import MEDIA
from .decoding import Decoder
from .values import Row


class LateNames(set[str]):
    """The late fields and keys that a stream has handed out so far. Its copies share them."""

    def __deepcopy__(self, memo: object) -> "LateNames":
        return self


class Merger:
    """Puts late values into decoded rows. `adopt` gives features that decode as the stream does."""

    def __init__(self, features: Any, adopt: Callable[[Any], Any], names: LateNames) -> None:
        media: list[Any] = [
            leaf for leaf in leaves(features or {}) if isinstance(leaf, tuple(MEDIA.values()))
        ]
        self._decodes = not media or any(leaf.decode for leaf in media)
        self._adopt, self._names = adopt, names
        self._decoders: dict[tuple[str, str], Decoder] = {}

    def row(self, row: Row, packed: dict[str, bytes | None]) -> Row:
        late = {name: unpack(data) for name, data in packed.items() if data}
        self._names.update(late_keys(row, late))
        for name, value in late.items():
            if isinstance(value, LateMedia):
                late[name] = self._decoded(row, name, value) if self._decodes else value.stored
        whole: Row = merged(row, late)
        return whole

    def rows(self, rows: Iterable[tuple[Any, Row]]) -> Iterator[tuple[Any, Row]]:
        """For rows that hold their own packed values."""
        for key, row in rows:
            yield key, self.row(row, row.pop(LATE)) if LATE in row else row

    def _decoded(self, row: Row, name: str, media: LateMedia) -> Any:
        if (name, media.kind) not in self._decoders:
            features = self._adopt(datasets.Features({name: MEDIA[media.kind]()}))
            self._decoders[name, media.kind] = Decoder(features)
        [decoded] = self._decoders[name, media.kind].rows([row | {name: media.stored}])
        return decoded[name]


def packed_rows(table: pa.Table) -> list[dict[str, bytes | None]]:
    """Each row's late values. Empty for a table that has none."""
    columns = late_columns(table)
    rows: list[Any] = pa.table(columns).to_pylist() if columns else []
    return rows


def leave_out(name: str, is_stored: bool) -> None:
    cause = f"{name} first appears after the samples that gave the stream its features"
    if is_stored:
        raise SchemaError(f"{cause}, and would be lost", INFER_ALL)
    message = f"Tables and tensors leave out what only plain rows carry: {cause}. {INFER_ALL}."
    warnings.warn(message, stacklevel=1)


def declared_table(table: pa.Table, is_stored: bool = False) -> pa.Table:
    """Without its late values. Where the table `is_stored`, any such value is an error."""
    columns = late_columns(table)
    for name, column in columns.items():
        if (row := pc.index(column.is_valid(), True).as_py()) >= 0:
            value = table[name][row].as_py() if name in table.column_names else None
            key = next(late_keys(value, unpack(column[row].as_py())), None)
            leave_out(f"the key {key!r} of {name!r}" if key else f"the field {name!r}", is_stored)
    return table.drop_columns([LATE + name for name in columns]) if columns else table


def declared_rows(
    rows: Iterable[tuple[Any, Row]], features: Any, names: list[LateNames], is_stored: bool
) -> Iterator[tuple[Any, Row]]:
    for key, row in rows:
        for name, data in row.pop(LATE, {}).items():
            if data:
                leave_out(f"a value of {name!r}", is_stored)
        yield key, _declared(row, features, set().union(*names), is_stored) if any(names) else row


def _declared(value: Any, feature: Any, late: Collection[str], is_stored: bool) -> Any:
    if isinstance(value, dict) and isinstance(feature, dict):
        gone = [key for key in value if key in late and key not in feature]
        for key in gone:
            leave_out(f"the field or key {key!r}", is_stored)
        kept = (item for item in value.items() if item[0] not in gone)
        return {key: _declared(item, feature.get(key), late, is_stored) for key, item in kept}
    if isinstance(value, list) and isinstance(feature, LISTS):
        return [_declared(item, feature.feature, late, is_stored) for item in value]
    return value


class _Uneven(dict[str, Any]):
    """A row with keys that other rows may lack. torch takes a batch's keys from its first row."""

    late: Collection[str]


def collatable(rows: Iterable[Row], names: list[LateNames]) -> Iterator[Row]:
    """The same rows. Those that may have late values are of a class that torch collates apart."""
    for row in rows:
        if (
            any(names)
            and type(row) is dict
            and (collate := sys.modules.get("torch.utils.data._utils.collate"))
        ):
            collate.default_collate_fn_map[_Uneven] = _collated
            row = _uneven(row, names[0] if len(names) == 1 else set().union(*names))
        yield row


def _uneven(value: Any, late: Collection[str]) -> Any:
    if isinstance(value, list):
        return [_uneven(item, late) for item in value]
    if type(value) is dict:
        value = _Uneven(value)
        value.late = late
    return value


def _collated(rows: list[Any], collate_fn_map: Any) -> Row:
    """A late key is in the batch only if every row has it, and its values can be collated."""
    collate, batch = sys.modules["torch.utils.data._utils.collate"].collate, {}
    for key, first in rows[0].items():
        try:
            values = [_uneven(first, rows[0].late), *(row[key] for row in rows[1:])]
            batch[key] = collate(values, collate_fn_map=collate_fn_map)
        except Exception:
            if key not in rows[0].late:
                raise
            leave_out(f"the field or key {key!r}", is_stored=False)
    return batch
