"""The edits of `stores.edits`, each as one UPDATE by primary key. Its parameters are the edit's fields."""

import functools
from typing import Any, NamedTuple

import sqlalchemy as sa

from celery_dblock.stores import edits
from celery_dblock.stores.base import CLOCK_STEP
from celery_dblock.stores.edits import AFTER_WINDOWS, BASE, BEGINNING, DIGITS, END, Summary

Sql = sa.ColumnElement[Any]

_SUMMARY_END = len(BEGINNING) + len(Summary._fields) * (DIGITS + 1)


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


_NOTHING, _ZERO, _ONE, _BASE = _literal(""), _literal(0), _literal(1), _literal(BASE)


class EditBuilder:
    def __init__(self, table: sa.Table, clock: Sql, dialect: str) -> None:
        self._table, self._clock, self._dialect, self._body = table, clock, dialect, table.c.body
        self._now = self._greatest(clock, table.c.version + _ONE)

    def statement(self, kind: type[edits.Edit]) -> sa.Update:
        """The statement returns the number that `Edited.of` takes. On MySQL it leaves that in LAST_INSERT_ID()."""
        columns, now = self._table.c, self._now
        is_open = self._slice(0, len(BEGINNING)) == _literal(BEGINNING)
        update = sa.update(self._table).where(columns.name == sa.bindparam("key"))
        if kind is edits.Close:
            closed = self._replace(self._body, self._slice(0, len(BEGINNING) + DIGITS), self._join(BEGINNING, _BASE))
            return update.where(is_open).values(body=closed)
        build = {edits.AddHolder: self._add, edits.RenewHolder: self._renew, edits.RemoveHolder: self._remove}[kind]
        conditions, body, needed_until = build()
        in_time = self._clock.between(columns.version - _literal(CLOCK_STEP - 1), _number("latest"))
        # Only CASE is sure to keep the database from reading numbers out of a record that is not open.
        applies = sa.case((is_open, sa.and_(now < self._field("until"), *conditions)), else_=sa.false())
        expires = self._greatest(columns.expires, *needed_until) if needed_until else columns.expires
        update = update.where(in_time, applies)
        is_listed = _ZERO
        if kind is edits.AddHolder:
            is_listed = sa.or_(_number("may_go_unlisted") == _ZERO, self._has(_text("owner")))
            is_listed = sa.case((is_listed, _ONE), else_=_ZERO)
        if self._dialect in ("mysql", "mariadb"):
            # MySQL assigns from left to right. So the version sees the new body, and the others see the old version.
            version = sa.func.last_insert_id(now * _literal(2) + is_listed).op("DIV")(_literal(2))
            return update.ordered_values(("body", body), ("expires", expires), ("version", version))
        answer = columns.version * _literal(2) + is_listed
        return update.values(body=body, expires=expires, version=now).returning(answer)

    def _add(self) -> _Change:
        now, cost, field, digits = self._now, _number("cost"), self._field, self._digits
        is_listed = field("holders") < _number("most_holders")
        may_go_unlisted = sa.and_(_number("may_go_unlisted") == _ONE, now < field("first_lapse"))
        conditions = [
            sa.or_(is_listed, may_go_unlisted),
            field("starts") == _number("starts"),
            field("period") == _number("period"),
            field("counted") + cost <= _number("starts"),
            sa.not_(self._has(_text("absent"))),
        ]
        lapse, window_end = now + _number("ttl"), now + _number("length")

        def if_listed(listed: Sql, unlisted: Sql = _NOTHING) -> Sql:
            return sa.case((is_listed, listed), else_=unlisted)

        def with_rate(text: Sql, without: Sql = _NOTHING) -> Sql:
            return sa.case((cost > _ZERO, text), else_=without)

        holding = self._join(self._least(field("first_lapse"), lapse) + _BASE, ",", digits("holders") + _ONE)
        holding = self._join(
            self._part(None, "until"), if_listed(self._join(holding, ","), self._part("first_lapse", "holders"))
        )
        shares_bucket = field("latest") >= now - now % _number("width")
        in_bucket = sa.case((shares_bucket, field("in_bucket")), else_=_ZERO) + cost
        counts = self._join(digits("counted") + cost, ",", now + _BASE, ",", in_bucket + _BASE, "],[", window_end)
        new_head = self._join(holding, with_rate(self._join(self._part("starts", "period"), counts)))
        old_head = with_rate(self._slice(0, _SUMMARY_END + len(",[") + DIGITS), self._part(None, "holders"))

        last_bucket = self._join("[", field("latest"), ",", field("in_bucket"), "]")
        kept_bucket = sa.case((shares_bucket, _NOTHING), else_=self._join(last_bucket, ","))
        old_buckets = self._join(with_rate(self._join(last_bucket, "]]]")), AFTER_WINDOWS)
        new_buckets = with_rate(self._join(kept_bucket, "[", now, ",", in_bucket, "]]]]"))
        holder = self._join("[", lapse, _text("owner"), now, _text("details"))

        body = self._replace(self._body, old_head, new_head)
        body = self._replace(body, old_buckets, self._join(new_buckets, AFTER_WINDOWS, if_listed(_text("origin"))))
        body = self._replace(body, _literal(END), self._join(if_listed(holder), END))
        return _Change(conditions, body, [window_end, lapse + _number("keep")])

    def _renew(self) -> _Change:
        lapse = self._now + _number("ttl")
        body = self._replace(self._body, _text("holder"), self._join("[", lapse, _text("owner")))
        return _Change([self._has(_text("holder"))], body, [lapse + _number("keep")])

    def _remove(self) -> _Change:
        head = self._join(self._part(None, "first_lapse"), self._digits("holders") - _ONE, ",")
        body = self._replace(self._body, self._part(None, "holders"), head)
        body = self._replace(self._replace(body, _text("holder"), _NOTHING), _text("origin"), _NOTHING)
        return _Change([self._has(_text("holder"))], body, [])

    def _field(self, name: str) -> Sql:
        return self._digits(name) - _BASE

    def _digits(self, name: str) -> Sql:
        return sa.cast(self._slice(_position(name), DIGITS), sa.BigInteger)

    def _part(self, first: str | None, last: str) -> Sql:
        """Return the summary's text from one field, or from the record's beginning, to the comma after another."""
        start = _position(first) if first else 0
        return self._slice(start, _position(last) + DIGITS + 1 - start)

    def _slice(self, start: int, length: int) -> Sql:
        return sa.func.substr(self._body, _literal(start + 1), _literal(length))

    def _replace(self, text: Sql, old: Sql, new: Sql) -> Sql:
        return sa.func.replace(text, old, new)

    def _has(self, text: Sql) -> Sql:
        if self._dialect == "postgresql":
            return sa.func.strpos(self._body, text) > _ZERO
        # MySQL would otherwise search by a collation, which is slow and ignores case.
        return sa.func.instr(self._body if self._dialect == "sqlite" else sa.cast(self._body, sa.BINARY), text) > _ZERO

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
