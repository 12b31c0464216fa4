"""In SQL an item is a row of the records' table, named by its collection and position. The primary key keeps the order.

Each write names its rows by their primary keys, as the records' do.
"""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from celery_dblock.stores.items import Collection, Item, ItemConnection, Listing, Range
from celery_dblock.stores.sql.sessions import Session, Statement, Values

_NEVER = 2**62

_PERMANENT = b"\xff"
"""Every release prunes by reading all the rows before this byte. So rows that never expire come after it."""


class ItemStatements:
    """Builds each statement only once, because that costs as much as running it."""

    def __init__(self, table: sa.Table, clock: sa.ColumnElement[int], dialect: sa.Dialect) -> None:
        self._table, self._clock, self._dialect = table, clock, dialect
        self.read = functools.cache(self._read)
        self.remove = sa.delete(table).where(table.c.name.in_(sa.bindparam("names", expanding=True)))
        mark = "?" if dialect.paramstyle == "qmark" else "%s"
        self._insert = f"INSERT INTO {dialect.identifier_preparer.format_table(table)} (name, version, expires, body)"
        self._values = f"({mark}, {mark}, {clock.compile(dialect=dialect)} + {mark}, {mark})"
        unchanged = (table.c.name == sa.bindparam("old"), table.c.version == sa.bindparam("seen"))
        row = {column.name: sa.bindparam(f"new_{column.name}", type_=column.type) for column in table.c}
        self.replace = sa.update(table).where(*unchanged).values({**row, "expires": clock + row["expires"]})
        self.count = sa.select(sa.func.count()).select_from(table).where(*self._in_range(0))

    def add(self, rows: int) -> str:
        """This is the driver's own SQL. Compiled statements for each number of rows would fill 30 MiB of a worker."""
        return f"{self._insert} VALUES {', '.join([self._values] * rows)}"

    def _read(self, ranges: int) -> sa.Executable:
        """Each row has the number of its range. One more row, without a name, has the time."""
        columns, parts = self._table.c, []
        for number in range(ranges):
            part = sa.select(sa.literal_column(str(number), sa.BigInteger).label("number"), columns.name, columns.body)
            part = part.where(*self._in_range(number)).order_by(columns.name).limit(sa.bindparam(f"limit{number}"))
            part = part.offset(sa.bindparam(f"skip{number}"))
            # SQLite has no brackets around the parts of a union, and MariaDB puts a subquery's text on disk.
            parts.append(sa.select(part.subquery()) if self._dialect.name == "sqlite" else part)
        return sa.union_all(*parts, sa.select(self._clock, sa.null(), sa.null()))

    def _in_range(self, number: int) -> tuple[sa.ColumnElement[bool], ...]:
        name = self._table.c.name
        return name >= sa.bindparam(f"first{number}"), name < sa.bindparam(f"end{number}")


class SqlItems(ItemConnection):
    deadline: float

    def __init__(self, statements: ItemStatements, session: Session) -> None:
        self._statements = statements
        self._session = session

    def add_items(self, items: Sequence[Item]) -> bool:
        # Writers that take their rows in the same order do not deadlock.
        values = tuple(value for item in sorted(items, key=_name_of) for value in _row(item).values())
        return self._write_unless_taken(self._statements.add(len(items)), values) is not None

    def replace_item(self, old: Item, new: Item) -> bool:
        values = {"old": _name_of(old), "seen": _version(old.body), **_row(new)}
        return bool(self._write_unless_taken(self._statements.replace, values))

    def remove_items(self, items: Sequence[Item]) -> None:
        self._session.execute(self._statements.remove, {"names": [*map(_name_of, items)]}, self.deadline)

    def read_items(self, ranges: Sequence[Range]) -> Listing:
        values: dict[str, Any] = {}
        for number, each in enumerate(ranges):
            values |= {**_bounds(each, number), f"limit{number}": each.limit, f"skip{number}": each.skip}
        rows, _ = self._session.execute(self._statements.read(len(ranges)), values, self.deadline)
        found: list[list[Item]] = [[] for _ in ranges]
        for number, name, body in rows:
            if name is not None:
                found[number].append(ranges[number].collection.item(bytes(name).partition(b"\0")[2].decode(), body))
        return Listing([sorted(items) for items in found], next(int(row[0]) for row in rows if row[1] is None))

    def count_items(self, within: Range) -> int:
        [(count,)], _ = self._session.execute(self._statements.count, _bounds(within, 0), self.deadline)
        return int(count)

    def _write_unless_taken(self, statement: Statement, values: Values) -> int | None:
        """Return the number of rows written, or None if a position is taken."""
        try:
            return self._session.execute(statement, values, self.deadline)[1]
        except sa.exc.IntegrityError:
            return None


def _name(collection: Collection, position: str) -> bytes:
    return (
        b"" if collection.lifetime else _PERMANENT
    ) + f"{collection.namespace}{collection.name}\0{position}".encode()


def _name_of(item: Item) -> bytes:
    return _name(item.collection, item.position)


def _version(body: str) -> int:
    """An item's version is a digest of its body, since MySQL would compare the text itself by a collation."""
    return int.from_bytes(hashlib.blake2b(body.encode(), digest_size=7).digest(), "big")


def _row(item: Item) -> dict[str, Any]:
    """The values are in the order of the table's columns."""
    lifetime = item.collection.lifetime or _NEVER
    return {
        "new_name": _name_of(item),
        "new_version": _version(item.body),
        "new_expires": lifetime,
        "new_body": item.body,
    }


def _bounds(each: Range, number: int) -> dict[str, Any]:
    return {f"first{number}": _name(each.collection, each.first), f"end{number}": _name(each.collection, each.end)}
