"""A log has a row for each request, and this module finds the conversations that those rows belong to.

Rows may come in any order, so they wait in a temporary database on the disk, and memory does not grow with the log.
"""

import hashlib
import itertools
import json
import sqlite3
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

from quantmill.corpus.documents import Document
from quantmill.corpus.turns import Turn
from quantmill.corpus.values import decoded
from quantmill.errors import QuantmillError

_TEST_ONE_IN = 4
_MOST_BRANCHES = 16  # An opening that more conversations share is a greeting or a worked example, and ties none.
_SYSTEM_ROLES = ("system", "developer")
_UNANSWERED = "replies whose request is missing, or shares its id"
_TABLES = """
    create table linked (id, follows, document);
    create index linked_ids on linked (id);
    create table continued (mark integer primary key);
    create table reasoned (mark integer primary key, turn);
    create table whole (mark, digest, openings, pairs, document, unique (mark, digest));
    create table endings (ending integer primary key, number);
    create table common (opening integer primary key);
    create table keys (number integer primary key, key);
"""


def mark_of(*parts: Any) -> int:
    """Hash these values to 56 bits, so that a mark fits one of SQLite's integers."""
    return int.from_bytes(hashlib.blake2b(json.dumps(parts, sort_keys=True, default=str).encode()).digest()[:7])


def words_of(text: str) -> str:
    """Return a text without the differences that saving it again can make."""
    return unicodedata.normalize("NFC", " ".join(text.split()))


def is_in(split: str | None, key: int) -> bool:
    """Say whether the documents with this key belong to a split. Without a split, all do."""
    return split is None or (key % _TEST_ONE_IN == 0) == (split == "test")


def merged(documents: Iterable[Document], split: str | None, left_out: Counter[str]) -> Iterator[Document]:
    """Yield the texts as they come, and then each conversation of the split once, at its full length."""
    try:
        with closing(sqlite3.connect("")) as database:
            log = _Log(database)
            for document in documents:
                if "text" in document:
                    yield document
                else:
                    log.add(document)
            log.join_linked(left_out)
            yield from log.conversations(split)
    except sqlite3.OperationalError as error:
        raise QuantmillError(
            f"cannot keep the conversations in a temporary file ({error}); set TMPDIR to a folder with room for them"
        ) from error


class _Log:
    def __init__(self, database: sqlite3.Connection) -> None:
        database.executescript(_TABLES)
        self._run, self._run_many = database.execute, database.executemany

    def _first(self, query: str, *values: Any) -> Any:
        """Return the first cell of a query's answer, or None."""
        return (self._run(query, values).fetchone() or [None])[0]

    def add(self, document: Document) -> None:
        """Keep a row in place of those that it repeats, unless another row repeats it."""
        row_id, follows = document.get("id"), document.get("follows")
        text = json.dumps({key: document[key] for key in ("messages", "tools")}, default=str)
        if row_id or follows:
            self._run("insert into linked values (?, ?, ?)", (row_id, follows, text))
            return
        said = _dialogue(document["messages"]) or document["messages"]
        own = [_turn_mark(turn) for turn in said]
        *earlier, mark = _prefix_marks(own)
        self._run_many("insert or ignore into continued values (?)", zip(earlier))
        self._run_many("delete from whole where mark = ?", zip(earlier))
        if _has_reasoning(said[-1]):  # The next request repeats this reply without its reasoning.
            keep = "insert into reasoned values (?, ?) on conflict (mark) do update set turn = max(turn, excluded.turn)"
            self._run(keep, (mark, json.dumps(said[-1], default=str)))
        if not self._first("select 1 from continued where mark = ?", mark):
            asked = [each for each, turn in zip(own, said, strict=True) if turn["role"] == "user"]
            openings = [*_prefix_marks(asked), mark_of(mark)]
            pairs = [mark_of(*pair) for pair in itertools.pairwise(own)]
            row = (mark, mark_of(text), json.dumps(openings), json.dumps(pairs), text)
            self._run("insert or ignore into whole values (?, ?, ?, ?, ?)", row)

    def join_linked(self, left_out: Counter[str]) -> None:
        """Add the rows that name the row before them, as a batch's replies and the Responses API's requests do."""
        last = """select follows, document from linked where id is null or id not in (select follows from linked
            where follows is not null) or id in (select id from linked group by id having count(*) > 1)"""
        for follows, text in self._run(last):
            document, seen = json.loads(text), set()
            while follows and follows not in seen:
                seen.add(follows)
                found = self._run("select distinct follows, document from linked where id = ? limit 2", [follows])
                earlier = found.fetchall()
                if len(earlier) != 1:
                    break
                follows, document = earlier[0][0], _joined(json.loads(earlier[0][1]), document)
            if follows and all(turn["role"] == "assistant" for turn in document["messages"]):
                left_out[_UNANSWERED] += 1
                continue
            left_out.update(["earlier turns that the log lacks"] if follows else [])
            self.add(document)
        if left_out[_UNANSWERED] and not self._first("select 1 from whole"):
            raise QuantmillError("it holds replies but no requests; name a folder that has the files of both")

    def conversations(self, split: str | None) -> Iterator[Document]:
        """Yield a split's conversations. Those with the same opening are of one split, and have the same "row"."""
        most = max(1, min(_MOST_BRANCHES, self._first("select count(distinct mark) from whole") // 2))
        common = "select value from whole, json_each(openings) group by value having count(distinct mark) > ?"
        self._run(f"insert into common {common}", [most])
        for number, pairs in self._run("select rowid, pairs from whole order by mark, digest"):
            endings = _sums(reversed(json.loads(pairs)[1:]))
            self._run_many("insert or ignore into endings values (?, ?)", zip(endings, itertools.repeat(number)))
        for (number,) in self._run("select rowid from whole"):
            self._run("insert into keys values (?, ?)", (number, self._key(number)))
        for number, key, count in self._run("select number, key, count(*) over (partition by key) from keys"):
            if is_in(split, key):
                document = json.loads(self._first("select document from whole where rowid = ?", number))
                self._restore_reasoning(_dialogue(document["messages"]))
                yield document | {"row": key} if count > 1 else document

    def _key(self, number: int) -> int:
        """Return the mark of the fewest requests that set a conversation apart, which later turns do not change.

        If a row starts as another ends, its history was cut short, and it takes the key of that row.
        """
        seen = set()
        while number and number not in seen:
            seen.add(number)
            openings, pairs = map(
                json.loads, self._run("select openings, pairs from whole where rowid = ?", [number]).fetchone()
            )
            rare = (each for each in openings if not self._first("select 1 from common where opening = ?", each))
            key: int = next(rare, openings[-1])
            starts = _sums(pairs[:-1])[key != openings[0] :]  # One common exchange is no proof.
            before = "select number from json_each(?) join endings on ending = value order by key desc"
            number = self._first(before, json.dumps(starts))
        return key

    def _restore_reasoning(self, said: list[Turn]) -> None:
        for turn, mark in zip(said, _prefix_marks(map(_turn_mark, said[:-1])), strict=False):
            logged = self._first("select turn from reasoned where mark = ?", mark)
            if logged and not _has_reasoning(turn):
                turn |= {key: value for key, value in json.loads(logged).items() if key != "tool_calls"}


def _dialogue(messages: list[Turn]) -> list[Turn]:
    """Leave out the system prompt, which may differ between the requests of a conversation, as by the time in it."""
    return list(itertools.dropwhile(lambda turn: turn["role"] in _SYSTEM_ROLES, messages))


def _joined(earlier: Document, later: Document) -> Document:
    before, after = _dialogue(earlier["messages"]), _dialogue(later["messages"])
    system = later["messages"][: -len(after) or None] or earlier["messages"][: -len(before) or None]
    return {"messages": system + before + after, "tools": later["tools"] or earlier["tools"]}


def _has_reasoning(turn: Turn) -> bool:
    return "reasoning_content" in turn or "</think>" in turn["content"]


def _turn_mark(turn: Turn) -> int:
    """Hash what stays the same when a client sends a turn again."""
    functions = [call.get("function") or call for call in turn.get("tool_calls", ()) if isinstance(call, dict)]
    calls = [(each.get("name"), decoded(each.get("arguments")) or {}) for each in functions if isinstance(each, dict)]
    text = turn["content"].rpartition("</think>")[2] if turn["role"] == "assistant" else turn["content"]
    return mark_of(turn["role"], words_of(text), calls)


def _prefix_marks(marks: Iterable[int]) -> list[int]:
    """Return a mark for the first item, one for the first two, and so on."""
    return list(itertools.accumulate(marks, mark_of))


def _sums(marks: Iterable[int]) -> list[int]:
    """Return running sums, which give a run of turns the same mark whether it is read forwards or backwards."""
    return list(itertools.accumulate(marks, lambda total, mark: (total + mark) % 2**56))
