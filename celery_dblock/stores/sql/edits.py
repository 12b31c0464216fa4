"""The edits of `stores.edits`, each as one UPDATE by primary key. Its parameters are the edit's fields.

The server plans a statement anew each time, and that is most of its cost. So a start has one for each kind of limit.
"""

import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_dblock.stores import edits
from celery_dblock.stores.base import CLOCK_STEP
from celery_dblock.stores.edits import AFTER_WINDOWS, BASE, BEGINNING, DIGITS, END, Summary

Sql = sa.ColumnElement[Any]


class Form(NamedTuple):
    """All that the statement for an edit depends on."""

    kind: type
    has_rate: bool = False
    may_go_unlisted: bool = False

    @classmethod
    def of(cls, edit: edits.Edit) -> "Form":
        if isinstance(edit, edits.AddHolder):
            return cls(edits.AddHolder, bool(edit.cost), bool(edit.may_go_unlisted))
        return cls(type(edit))


class _Change(NamedTuple):
    conditions: list[Sql]
    body: Sql
    needed_until: list[Sql]


def _number(name: str) -> Sql:
    return sa.bindparam(name, type_=sa.BigInteger)


def _text(name: str) -> Sql:
    return sa.bindparam(name, type_=sa.Text)


def _literal(value: str | int) -> Sql:
    return sa.literal_column(str(value), sa.BigInteger) if isinstance(value, int) else sa.literal_column(f"'{value}'")


_NOTHING, _ZERO, _ONE, _TWO, _BASE = _literal(""), _literal(0), _literal(1), _literal(2), _literal(BASE)


class EditBuilder:
    def __init__(self, table: sa.Table, clock: Sql, dialect: str, form: Form) -> None:
        if dialect == "postgresql" and form.kind is not edits.Close:
            # Its clock is a long expression, which is then parsed only once.
            clock = sa.select(clock.label("now")).subquery("clock").c.now
        self._table, self._clock, self._dialect, self._form, self._body = table, clock, dialect, form, table.c.body
        self._is_mysql = dialect in ("mysql", "mariadb")
        self._now = self._greatest(clock, table.c.version + _ONE)
        self._has_room = self._field("holders") < _number("most_holders") + _BASE

    def statement(self) -> sa.Update:
        """The statement returns the number that `Edited.of` takes. On MySQL it leaves that in LAST_INSERT_ID()."""
        columns, now, kind = self._table.c, self._now, self._form.kind
        is_open = self._slice(0, len(BEGINNING)) == _literal(BEGINNING)
        update = sa.update(self._table).where(columns.name == sa.bindparam("key"))
        if kind is edits.Close:
            closed = sa.func.replace(self._body, self._fields(None, "until"), _literal(f"{BEGINNING}{BASE}"))
            return update.where(is_open).values(body=closed)
        build = {edits.AddHolder: self._add, edits.RenewHolder: self._renew, edits.RemoveHolder: self._remove}[kind]
        conditions, body, needed_until = build()
        in_time = self._clock.between(columns.version - _literal(CLOCK_STEP - 1), _number("latest"))
        # Only CASE is sure to keep the database from reading numbers out of a record that is not open.
        update = update.where(sa.case((is_open, sa.and_(in_time, now < self._field("until"), *conditions))))
        if self._is_mysql:
            # MySQL assigns from left to right, so the answer comes first, while the body is still the old one.
            noted_now = sa.func.last_insert_id(now * _TWO + self._if_listed(_ONE, _ZERO)).op("DIV")(_TWO)
            expires = self._greatest(columns.expires, noted_now, *needed_until)
            return update.ordered_values(("expires", expires), ("body", body), ("version", now))
        # RETURNING sees only the new body.
        is_listed = sa.case((self._has("owner"), _ONE), else_=_ZERO) if self._form.may_go_unlisted else _ONE
        expires = self._greatest(columns.expires, *needed_until) if needed_until else columns.expires
        return update.values(body=body, expires=expires, version=now).returning(columns.version * _TWO + is_listed)

    def _add(self) -> _Change:
        now, cost, field, join = self._now, _number("cost"), self._field, self._join
        lapse, window_end = now + _number("ttl"), now + _number("length")
        fits = sa.or_(self._has_room, now < field("first_lapse")) if self._form.may_go_unlisted else self._has_room
        conditions = [fits, self._fields("starts", "period") == _text("rate"), sa.not_(self._has("absent"))]
        holders = field("holders") + self._if_listed(_ONE, _ZERO)
        first_lapse = self._least(field("first_lapse"), lapse)
        head: list[Sql | str] = [self._fields(None, "until"), ",", first_lapse, ",", holders]
        old_head, old_buckets = self._fields(None, "holders"), _literal(AFTER_WINDOWS)
        buckets: list[Sql | str] = []
        needed_until = [lapse + _number("keep")]
        if self._form.has_rate:
            conditions.append(field("counted") + cost <= _number("starts") + _BASE)
            shares_bucket = field("latest") >= now - now % _number("width")
            in_bucket = sa.case((shares_bucket, field("in_bucket")), else_=_BASE) + cost
            head += [",", _text("rate"), ",", field("counted") + cost, ",", now, ",", in_bucket, "],[", window_end]
            old_head = self._slice(0, _position("in_bucket") + DIGITS + len("],[") + DIGITS)
            last: list[Sql | str] = [self._fields("latest", "latest"), ",", field("in_bucket") - _BASE]
            old_buckets = join(*last, f"]]]]{AFTER_WINDOWS}")
            shared, new = join(now, ",", field("in_bucket") - _BASE + cost), join(*last, "],[", now, ",", cost)
            buckets = [sa.case((shares_bucket, shared), else_=new), "]]]]"]
            needed_until.append(window_end)
        holder = self._if_listed(join("[", lapse, _text("owner"), now, _text("details"), END), _literal(END))
        body = sa.func.replace(self._body, old_head, join(*head))
        body = sa.func.replace(body, old_buckets, join(*buckets, AFTER_WINDOWS, self._if_listed(_text("origin"))))
        return _Change(conditions, sa.func.replace(body, _literal(END), holder), needed_until)

    def _renew(self) -> _Change:
        lapse = self._now + _number("ttl")
        body = sa.func.replace(self._body, _text("holder"), self._join("[", lapse, _text("owner")))
        return _Change([self._has("holder")], body, [lapse + _number("keep")])

    def _remove(self) -> _Change:
        head = self._join(self._fields(None, "first_lapse"), ",", self._field("holders") - _ONE)
        body = sa.func.replace(self._body, self._fields(None, "holders"), head)
        body = sa.func.replace(sa.func.replace(body, _text("holder"), _NOTHING), _text("origin"), _NOTHING)
        return _Change([self._has("holder")], body, [])

    def _if_listed(self, listed: Sql, unlisted: Sql = _NOTHING) -> Sql:
        return sa.case((self._has_room, listed), else_=unlisted) if self._form.may_go_unlisted else listed

    def _field(self, name: str) -> Sql:
        return sa.cast(self._fields(name, name), sa.BigInteger)

    def _fields(self, first: str | None, last: str) -> Sql:
        """Return the summary's text from one field, or from the record's beginning, to the end of another."""
        start = _position(first) if first else 0
        return self._slice(start, _position(last) + DIGITS - start)

    def _slice(self, start: int, length: int) -> Sql:
        return sa.func.substr(self._body, _literal(start + 1), _literal(length))

    def _has(self, name: str) -> Sql:
        if self._is_mysql:
            # INSTR would search by a collation, which is slow and ignores case.
            return sa.func.length(sa.func.replace(self._body, _text(name), _NOTHING)) < sa.func.length(self._body)
        return sa.Function("strpos" if self._dialect == "postgresql" else "instr", self._body, _text(name)) > _ZERO

    def _join(self, *parts: Sql | str) -> Sql:
        pieces = [_literal(part) if isinstance(part, str) else part for part in parts]
        if self._dialect != "sqlite":
            return sa.func.concat(*pieces)
        return functools.reduce(lambda left, right: left.op("||")(sa.Grouping(right)), pieces, _NOTHING)

    def _greatest(self, *numbers: Sql) -> Sql:
        return sa.Function("max" if self._dialect == "sqlite" else "greatest", *numbers, type_=sa.BigInteger)

    def _least(self, *numbers: Sql) -> Sql:
        return sa.Function("min" if self._dialect == "sqlite" else "least", *numbers, type_=sa.BigInteger)


def _position(name: str) -> int:
    return len(BEGINNING) + Summary._fields.index(name) * (DIGITS + 1)
