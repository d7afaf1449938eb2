"""Extraction of the fields that have a role from JSON records, as columns.

The result for a record is a function of its bytes alone, and `FieldExtractor._extract_record` defines it. A msgspec
struct of the keys seen so far gives the same result much faster, and refuses any record with another key. The struct
is only a cache: its content affects speed, and never a result.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec

from pagecast.stream.formats import column_roles

ABSENT = msgspec.UNSET
MAX_PATH_LENGTH = 4  # keys; a field that is nested more deeply has no role
MAX_CACHED_PATHS = 500  # Each takes 8 bytes in every decoded record.
DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError)
_DATE_KEYS = ("date", "day", "ds")
_decode_object = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

type Path = tuple[str, ...]
type Rank = tuple[int, ...]  # Lower is better.
type Shape = dict[Path, bool]  # whether the value at each path is an object


@dataclass
class Fields:
    """The fields of a batch of records.

    Attributes:
        columns: For each column that a record may have, each record's best value, or `ABSENT`. The columns are the
            `ROLES`, and `mark`, `views`, `other_views`, `count`, `date`, `utc_time` and `request`.
        ranks: For each column, the rank of each path that may have supplied it.
        invalid_indexes: The records that are not JSON objects, or that have an undecodable field with a role.
    """

    columns: dict[str, list[Any]] = field(default_factory=dict)
    ranks: defaultdict[str, dict[Path, Rank]] = field(default_factory=lambda: defaultdict(dict))
    invalid_indexes: list[int] = field(default_factory=list)


class FieldExtractor:
    """Finds the page, time, views and traits of JSON records of any shape.

    Attributes:
        _shape: The key paths that the cached struct has.
        _attributes: The struct attribute of each of those paths.
        _ranks: For each column, the rank of each of those paths that may supply it, best first.
    """

    def __init__(self, named_fields: dict[str, str]) -> None:
        """Create an extractor. `named_fields` has the dotted path of each role that the user has specified."""
        self._named_fields = named_fields
        self._get_cached_ranks = lru_cache(8 * MAX_CACHED_PATHS)(self._compute_ranks)
        self._compile_shape({})

    def extract_fields(self, values: Sequence[bytes]) -> Fields:
        """Return the fields of `values`, whose size and nesting depth the caller has bounded.

        It may extend or replace the cached struct. An undecodable value is listed in `invalid_indexes`.
        """
        structs, missed_indexes = self._decode_structs(values, may_learn=True)
        fields = Fields()
        for column, ranks in self._ranks.items():
            fields.columns[column] = self._extract_column(structs, list(ranks))
            fields.ranks[column] = dict(ranks)
        for index in missed_indexes:
            try:
                record = self._extract_record(values[index])
            except DECODE_ERRORS:
                fields.invalid_indexes.append(index)
                continue
            for column, (rank, path, value) in record.items():
                if column not in fields.columns:
                    fields.columns[column] = [ABSENT] * len(values)
                fields.columns[column][index] = value
                fields.ranks[column][path] = rank
        return fields

    def _extract_record(self, value: bytes) -> dict[str, tuple[Rank, Path, Any]]:
        """Return the rank, path and value of each column's best field. A null is chosen only as a last resort.

        Only the top-level fields that hold a role are decoded, so invalid UTF-8 elsewhere does not reject the record.

        Raises:
            msgspec.DecodeError: `value` is not a JSON object.
            UnicodeDecodeError: A key, or a field that holds a role, is not UTF-8.
        """
        raw_fields = _decode_object(value)
        decoded: dict[str, Any] = {}
        candidates = defaultdict[str, list[tuple[Rank, Path, Any]]](list)
        for path, is_object in _walk_paths(raw_fields):
            ranks = {} if is_object else self._get_ranks(path)
            if not ranks:
                continue
            if path[0] not in decoded:
                decoded[path[0]] = msgspec.json.decode(raw_fields[path[0]])
            leaf: Any = decoded
            for key in path:
                leaf = leaf[key]
            for column, rank in ranks.items():
                candidates[column].append((rank, path, leaf))
        return {
            column: min(choices, key=lambda choice: (choice[2] is None, choice[:2]))
            for column, choices in candidates.items()
        }

    def _decode_structs(self, values: Sequence[bytes], may_learn: bool) -> tuple[list[Any], list[int]]:
        """Return a struct for each value, and the indexes of the values that do not fit it, whose structs are empty.

        With `may_learn`, the struct is first extended by the keys of the values that do not fit.
        """
        structs: list[Any] = []
        missed_indexes: list[int] = []
        remaining = iter(values)
        empty_struct = self._struct_type()
        while len(structs) < len(values):
            try:
                structs.extend(map(self._decode_struct, remaining))
            except DECODE_ERRORS:
                missed_indexes.append(len(structs))
                structs.append(empty_struct)
        if may_learn and missed_indexes and self._learn_shapes([values[index] for index in missed_indexes]):
            return self._decode_structs(values, may_learn=False)
        return structs, missed_indexes

    def _learn_shapes(self, values: list[bytes]) -> bool:
        """Add the paths of a sample of `values` to the struct, and return whether it changed.

        If the total would exceed `MAX_CACHED_PATHS`, the new paths replace the cached ones, given at least 100
        `values`.
        """
        learned: Shape = {}
        for value in values[:: len(values) // 100 + 1]:
            try:
                shape = dict(_walk_paths(_decode_object(value)))
            except DECODE_ERRORS:
                continue
            if len(learned | shape) <= MAX_CACHED_PATHS and all(_is_struct_key(path[-1]) for path in shape):
                learned = _merge_shapes(learned, shape)
        merged = _merge_shapes(self._shape, learned)
        if merged == self._shape or (len(merged) > MAX_CACHED_PATHS and len(values) < 100):
            return False
        self._compile_shape(merged if len(merged) <= MAX_CACHED_PATHS else learned)
        return True

    def _compile_shape(self, shape: Shape) -> None:
        """Replace the cached struct, its decoder and the ranks of its paths by those for `shape`."""
        self._shape = shape
        self._attributes = {path: f"field_{index}" for index, path in enumerate(shape)}
        self._struct_type = self._define_struct(())
        self._decode_struct = msgspec.json.Decoder(self._struct_type).decode
        entries = [(rank, path, column) for path in shape for column, rank in self._get_ranks(path).items()]
        self._ranks = defaultdict[str, dict[Path, Rank]](dict)
        for rank, path, column in sorted(entries):
            self._ranks[column][path] = rank

    def _define_struct(self, parent: Path) -> type[msgspec.Struct]:
        """Return the struct type of the object at `parent`. A field accepts an object only if its keys are known."""
        definitions = []
        keys = {}
        for path, is_object in self._shape.items():
            if path[:-1] == parent:
                is_unused = not parent and not is_object and not self._get_ranks(path)
                field_type: Any = str | int | float | bool | None
                field_type |= list[msgspec.Raw] if is_unused else list
                if is_object:
                    field_type |= self._define_struct(path) if len(path) < MAX_PATH_LENGTH else dict
                definitions.append((self._attributes[path], field_type, ABSENT))
                keys[self._attributes[path]] = path[-1]
        return msgspec.defstruct("Record", definitions, rename=keys, gc=False, forbid_unknown_fields=True)

    def _extract_column(self, structs: list[Any], paths: list[Path]) -> list[Any]:
        """Return each struct's value at the first of `paths` that has one, preferring a non-null, or `ABSENT`."""
        column: list[Any] = []
        for path in paths:
            if column and not {type(ABSENT), type(None)} & set(map(type, column)):
                break
            values = list(map(attrgetter(self._attributes[path[:1]]), structs))
            for length in range(2, len(path) + 1):
                values = list(map(getattr, values, repeat(self._attributes[path[:length]]), repeat(ABSENT)))
            object_types = set(filter(_is_object_type, set(map(type, values)))) if self._shape[path] else None
            if object_types:
                values = [ABSENT if type(value) in object_types else value for value in values]
            has_values = column.count(ABSENT) < len(column)
            column = list(map(_choose_value, column, values, strict=True)) if has_values else values
        return column

    def _get_ranks(self, path: Path) -> dict[str, Rank]:
        """Return the rank of `path` in each column that it may supply. Long keys have no role, and are not cached."""
        return self._get_cached_ranks(path) if all(map(_is_struct_key, path)) else {}

    def _compute_ranks(self, path: Path) -> dict[str, Rank]:
        """Return the rank of `path` in each column of `Fields` that it may supply, without the cache."""
        ranks: dict[str, Rank] = {"mark": (0,)} if path == ("complete_through",) else {}
        if self._named_fields or column_roles.may_have_role(path):
            for role in (*column_roles.ROLES, "views"):
                if (rank := self._compute_rank(role, path)) is not None:
                    ranks[role] = rank
        if "time" in ranks and column_roles.normalize_name("".join(path)) in _DATE_KEYS:
            ranks["date"] = ranks["time"]
        if "time" in ranks and path[-1].endswith("tstamp"):  # Snowplow's times have no offset.
            ranks["utc_time"] = ranks["time"]
        if "page" in ranks and path == ("request",):
            ranks["request"] = ranks["page"]
        if "views" in ranks and path == ("count",):
            ranks["count"] = ranks["views"]
        elif "views" in ranks and ranks["views"][-1] >= column_roles.OTHER_COUNT_RANK:
            ranks["other_views"] = ranks.pop("views")
        return ranks

    def _compute_rank(self, role: str, path: Path) -> Rank | None:
        """Return how well the field at `path` fits `role` (lower is better), or None if it does not.

        A path that is a known name in full ranks before one that only ends in a known name.
        """
        if role in self._named_fields:
            return (0,) if ".".join(path).lower() == self._named_fields[role].lower() else None
        if (path_rank := column_roles.get_rank(role, "".join(path))) is not None:
            return (0, path_rank) if role != "views" or len(path) == 1 else None
        last_key_rank = column_roles.get_nested_rank(role, path)
        return None if last_key_rank is None else (len(path), last_key_rank)


def _walk_paths(raw_fields: dict[str, msgspec.Raw], parent: Path = ()) -> Iterator[tuple[Path, bool]]:
    """Yield each path of up to `MAX_PATH_LENGTH` keys, and whether its value is an object."""
    for key, raw in raw_fields.items():
        path = (*parent, key)
        is_object = memoryview(raw)[0] == ord("{")
        yield path, is_object
        if is_object and len(path) < MAX_PATH_LENGTH:
            yield from _walk_paths(_decode_object(raw), path)


def _merge_shapes(first: Shape, second: Shape) -> Shape:
    """Return the union of two shapes, in which a path is an object if it is one in either."""
    return first | {path: is_object or first.get(path, False) for path, is_object in second.items()}


def _is_struct_key(key: str) -> bool:
    """Return whether a JSON key is short, printable and free of escapes, so that a struct field can have it."""
    return len(key) < 200 and key.isprintable() and '"' not in key and "\\" not in key


def _is_object_type(value_type: type) -> bool:
    """Return whether `value_type` is the type of a decoded JSON object: a struct or a dict."""
    return issubclass(value_type, msgspec.Struct | dict)


def _choose_value(best: Any, other: Any) -> Any:
    """Return `best`, or `other` if it is more informative: a value outranks None, which outranks `ABSENT`."""
    return other if best is ABSENT or (best is None and other is not ABSENT) else best
