"""Conversations in SQLite. docs/formats.md describes the tables."""

import json
import sqlite3
import time
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import PurePath
from typing import Any

from tokenglass.configs import InputError, paths
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.snippet import snippet_around
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.events import Alternative, Token
from tokenglass.engine.system.disk_cache import DiskCache
from tokenglass.engine.text.codec import restored_parts, stored_parts

# The database's user_version counts how many of these have run. Add to the list; never change an item.
MIGRATIONS = [
    (
        """CREATE TABLE conversations (
            id TEXT PRIMARY KEY, title TEXT NOT NULL, model TEXT, system TEXT, head TEXT, updated REAL NOT NULL)""",
        """CREATE TABLE messages (
            id TEXT PRIMARY KEY, conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE, parent TEXT,
            role TEXT NOT NULL, created REAL NOT NULL, content TEXT NOT NULL, details TEXT NOT NULL)""",
        "CREATE INDEX messages_by_conversation ON messages (conversation)",
        "CREATE TABLE tokens (message TEXT PRIMARY KEY REFERENCES messages ON DELETE CASCADE, events BLOB NOT NULL)",
        "CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
    ),
    (
        "CREATE TABLE images (digest TEXT PRIMARY KEY, data BLOB NOT NULL)",
        """CREATE TABLE shown (
            message TEXT NOT NULL REFERENCES messages ON DELETE CASCADE, digest TEXT NOT NULL REFERENCES images,
            PRIMARY KEY (message, digest))""",
    ),
]

_DELETE_UNUSED_IMAGES = "DELETE FROM images WHERE digest NOT IN (SELECT digest FROM shown)"
# The fields of a token that are stored. A new field of Token changes the format only once it is listed here.
_TOKEN_KEYS = (
    "id", "piece", "raw", "text", "time", "pending", "held", "invalid", "logprob", "entropy", "top", "drafted",
    "non_finite", "forced", "masked", "allowed",
)  # fmt: skip
_COMPRESSION_LEVEL = 3

_DAMAGED = "is damaged; move it away to start a new one"
_FAULTS = {
    sqlite3.SQLITE_BUSY: "is locked by another program",
    sqlite3.SQLITE_READONLY: "is read-only",
    sqlite3.SQLITE_FULL: "cannot grow: the disk is full",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}
_PRIMARY_CODE_MASK = 0xFF  # the higher bits of SQLite's error code only add detail

_MOST_SEARCH_WORDS = 32
_TYPED_COUNT = 200
_TYPED_LENGTH_LIMIT = 4000
_RECENT_MODEL_COUNT = 8


class StoreError(InputError):
    """The database cannot be used. The file is left as it was."""


@dataclass
class Summary:
    """A conversation as a row of a list."""

    id: str
    title: str
    model: str | None
    updated: float
    messages: int  # how many it has, on all its branches
    snippet: str | None = None  # the text around the words that were searched for
    message: str | None = None  # the id of the message that the snippet is from


class Store:
    """The database of conversations.

    Each call is one transaction on its own connection, so any thread and any number of programs may call.
    """

    lock_timeout = 3.0  # seconds to wait for another program's lock

    def __init__(self) -> None:
        self.path = paths.conversations_file()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Open the database, creating or migrating it if need be. Any failure, also in the block, is a StoreError."""
        try:
            if not self.path.exists():
                self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
                self.path.touch(mode=0o600)
            with closing(sqlite3.connect(self.path, timeout=self.lock_timeout)) as db:
                db.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
                self._migrate(db)
                with db:
                    yield db
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & _PRIMARY_CODE_MASK
            fault = _FAULTS.get(code, f"cannot be used: {error}")
            raise StoreError(f"{self.path} {fault}") from None
        except OSError as error:
            raise StoreError(f"cannot create {self.path}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, zlib.error):
            raise StoreError(f"{self.path} holds a record that cannot be read") from None

    def _migrate(self, db: sqlite3.Connection) -> None:
        """Run the migrations that the database has not had yet."""
        latest = len(MIGRATIONS)
        if _version(db) == latest:
            return
        with db:
            db.execute("BEGIN IMMEDIATE")
            version = _version(db)  # again, under the lock: another program may have got here first
            if version > latest:
                raise StoreError(f"{self.path} is version {version}; this Tokenglass reads up to {latest}")
            for statements in MIGRATIONS[version:]:
                for statement in statements:
                    db.execute(statement)
            db.execute(f"PRAGMA user_version = {latest}")

    # Writing

    def save(self, conversation: Conversation, *changed: Entry) -> None:
        """Write the changed messages, and any that the database lacks. Tokens that are stored leave their entries."""
        entries, head = conversation.state_to_save()
        with_stored_tokens = []
        with self._transaction() as db:
            _write_conversation(db, conversation, head)
            stored_ids = set(_column(db, "SELECT id FROM messages WHERE conversation = ?", conversation.id))
            for entry in entries:
                is_new = entry.id not in stored_ids
                if is_new or entry in changed or entry.tokens is not None:
                    _write_message(db, conversation.id, entry)
                if is_new:
                    _write_images(db, entry)
                if entry.tokens is not None:
                    db.execute("REPLACE INTO tokens VALUES (?, ?)", (entry.id, _pack_tokens(entry.tokens)))
                    with_stored_tokens.append(entry)
        for entry in with_stored_tokens:  # only once the transaction has succeeded
            entry.tokens = None

    def rename(self, conversation_id: str, title: str) -> None:
        _require_utf8(title, "the title")
        title = title.strip()
        if not title:
            raise InputError("the title is empty")
        with self._transaction() as db:
            db.execute("UPDATE conversations SET title = ? WHERE id = ?", (title, conversation_id))

    def retract(self, *entries: Entry) -> None:
        """Delete messages, and any conversation that this leaves empty."""
        from_empty = "FROM conversations WHERE id NOT IN (SELECT conversation FROM messages)"
        with self._transaction() as db:
            db.executemany("DELETE FROM messages WHERE id = ?", [(entry.id,) for entry in entries])
            for conversation_id in _column(db, f"SELECT id {from_empty}"):
                DiskCache(conversation_id).clear()
            db.execute(f"DELETE {from_empty}")
            db.execute(_DELETE_UNUSED_IMAGES)

    def delete(self, conversation_id: str) -> None:
        """Delete a conversation, the images that only it shows, and its disk cache."""
        with self._transaction() as db:
            db.execute("DELETE FROM conversations WHERE id = ?", (conversation_id,))
            db.execute(_DELETE_UNUSED_IMAGES)
        DiskCache(conversation_id).clear()

    # Reading

    def search(self, words: str = "") -> list[Summary]:
        """The conversations whose title or messages hold every word, in any case, newest first."""
        _require_utf8(words, "the search")
        folded_words = words.casefold().split()[:_MOST_SEARCH_WORDS]
        conditions = ""
        for number in range(1, len(folded_words) + 1):
            conditions += f""" AND (instr(fold(title), ?{number})
                OR EXISTS (SELECT 1 FROM messages WHERE conversation = c.id AND instr(fold(content), ?{number})))"""
        query = f"""SELECT id, title, model, updated, (SELECT count(*) FROM messages WHERE conversation = c.id)
            FROM conversations c WHERE 1 {conditions} ORDER BY updated DESC"""

        with self._transaction() as db:
            db.create_function("fold", 1, str.casefold, deterministic=True)  # SQLite's own folds only ASCII
            summaries = [Summary(*row) for row in db.execute(query, folded_words)]
            if folded_words:
                for summary in summaries:
                    summary.snippet, summary.message = _best_match(db, summary.id, folded_words)
        return summaries

    def find(self, name: str | None) -> str:
        """The id of the conversation whose id starts with `name`. For None or "last", it is the newest."""
        with self._transaction() as db:
            ids = _column(db, "SELECT id FROM conversations ORDER BY updated DESC")
        if name in (None, "last"):
            if not ids:
                raise InputError("there are no conversations yet")
            return str(ids[0])
        matches = [conversation_id for conversation_id in ids if name and conversation_id.startswith(name)]
        if len(matches) != 1:
            problem = "matches several conversations" if matches else "is not a conversation's id"
            raise InputError(f"{name!r} {problem}; see `tokenglass conversations list`")
        return str(matches[0])

    def load(self, name: str | None = None) -> Conversation:
        """Read the conversation that `find` gives for this name, with all its branches but without its tokens."""
        conversation_id = self.find(name)
        with self._transaction() as db:
            query = "SELECT title, model, system, head FROM conversations WHERE id = ?"
            title, model, system, head = db.execute(query, (conversation_id,)).fetchone()
            conversation = Conversation(conversation_id, title, model, system)
            for entry in _read_entries(db, conversation_id):
                conversation.add(entry)
        if head in conversation.entries:
            conversation.head = head
        return conversation

    def tokens(self, entry: Entry) -> list[Token]:
        """A reply's tokens. One that a kill cut short has none."""
        unsaved = entry.tokens  # read once, since a save on another thread takes them away
        if unsaved is not None:
            return unsaved
        with self._transaction() as db:
            packed = _column(db, "SELECT events FROM tokens WHERE message = ?", entry.id)
            return _unpack_tokens(packed[0]) if packed else []

    def trace_names(self, conversation_id: str) -> set[str]:
        """The file names of the traces of a conversation's replies, on every branch."""
        query = "SELECT json_extract(details, '$.trace') FROM messages WHERE conversation = ? AND json_valid(details)"
        with self._transaction() as db:
            return {PurePath(path).name for path in _column(db, query, conversation_id) if isinstance(path, str)}

    def recent_user_messages(self) -> list[str]:
        """The user's latest messages in any conversation, oldest first, without the very long ones."""
        query = "SELECT content FROM messages WHERE role = 'user' AND length(content) < ? ORDER BY rowid DESC LIMIT ?"
        with self._transaction() as db:
            return _column(db, query, _TYPED_LENGTH_LIMIT, _TYPED_COUNT)[::-1]

    # The models that were opened. In `state`, the key `model` has the last, and `used MODEL` the time of each.

    def remember_model(self, model: str) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO state VALUES ('model', ?), (?, ?)", (model, f"used {model}", time.time()))

    def forget_last_model(self) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM state WHERE key = 'model'")

    def last_model(self) -> str | None:
        with self._transaction() as db:
            models = _column(db, "SELECT value FROM state WHERE key = 'model'")
        return models[0] if models else None

    def recent_models(self) -> list[str]:
        """The models that were last opened or used in a conversation, newest first."""
        query = """SELECT model FROM (
            SELECT model, updated FROM conversations WHERE model IS NOT NULL
            UNION ALL SELECT substr(key, length('used ') + 1), value + 0 FROM state WHERE key GLOB 'used *'
        ) GROUP BY model ORDER BY max(updated) DESC LIMIT ?"""
        with self._transaction() as db:
            return _column(db, query, _RECENT_MODEL_COUNT)


def _column(db: sqlite3.Connection, query: str, *parameters: object) -> list[Any]:
    """Run a query for one column, and return its values."""
    return [row[0] for row in db.execute(query, parameters)]


def _version(db: sqlite3.Connection) -> int:
    return int(_column(db, "PRAGMA user_version")[0])


def _write_conversation(db: sqlite3.Connection, conversation: Conversation, head: str | None) -> None:
    """Write the conversation's own row. A stored title is changed only by `rename`."""
    db.execute(
        """INSERT INTO conversations VALUES (?1, ?2, ?3, ?4, ?5, ?6)
        ON CONFLICT (id) DO UPDATE SET model = ?3, system = ?4, head = ?5, updated = ?6""",
        (conversation.id, conversation.title, conversation.model, conversation.system, head, time.time()),
    )


def _write_message(db: sqlite3.Connection, conversation_id: str, entry: Entry) -> None:
    details = json.dumps(entry.details | stored_parts(entry.role, entry.content, entry.parts))
    db.execute(
        """INSERT INTO messages VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7)
        ON CONFLICT (id) DO UPDATE SET content = ?6, details = ?7""",
        (entry.id, conversation_id, entry.parent, entry.role, entry.created, _storable(entry.content), details),
    )


def _write_images(db: sqlite3.Connection, entry: Entry) -> None:
    for image in entry.images:
        db.execute("INSERT OR IGNORE INTO images VALUES (?, ?)", (image.digest, image.data))
        db.execute("INSERT OR IGNORE INTO shown VALUES (?, ?)", (entry.id, image.digest))


def _read_entries(db: sqlite3.Connection, conversation_id: str) -> Iterator[Entry]:
    """A conversation's messages in the order in which they were stored."""

    @cache
    def image_data(digest: str) -> bytes:
        """Empty if the image is missing."""
        return b"".join(_column(db, "SELECT data FROM images WHERE digest = ?", digest))

    query = "SELECT role, content, parent, id, created, details FROM messages WHERE conversation = ? ORDER BY rowid"
    for role, content, parent, entry_id, created, details_json in db.execute(query, (conversation_id,)):
        details = dict(json.loads(details_json))
        part_records = details.pop("parts", [])
        parts = restored_parts(part_records, image_data)
        yield Entry(role, content, parent, entry_id, created, details, given=parts)


def _pack_tokens(tokens: list[Token]) -> bytes:
    """The tokens as a compressed JSON list."""
    records = []
    for token in tokens:
        records.append({key: getattr(token, key) for key in _TOKEN_KEYS})
    text = json.dumps(records, separators=(",", ":"))
    return zlib.compress(text.encode(), _COMPRESSION_LEVEL)


def _unpack_tokens(packed: bytes) -> list[Token]:
    tokens = []
    for record in json.loads(zlib.decompress(packed)):
        fields = {key: record[key] for key in _TOKEN_KEYS if key in record}
        fields["top"] = [Alternative(*alternative) for alternative in fields["top"]]
        tokens.append(Token(**fields))
    return tokens


def _best_match(db: sqlite3.Connection, conversation_id: str, words: list[str]) -> tuple[str | None, str | None]:
    """A snippet of the latest message that has the most of the words, and its id. Both are None if none has any."""

    def words_in(row: tuple[str, str]) -> int:
        folded = row[0].casefold()
        return sum(1 for word in words if word in folded)

    rows = db.execute("SELECT content, id FROM messages WHERE conversation = ? ORDER BY rowid DESC", (conversation_id,))
    content, entry_id = max(rows, key=words_in, default=("", None))
    snippet = snippet_around(content, words)
    if snippet is None:
        return None, None
    return snippet, entry_id


def _require_utf8(text: str, what: str) -> None:
    if _storable(text) != text:
        raise InputError(f"{what} is not valid UTF-8 text")


def _storable(text: str) -> str:
    """The text with an escape for each lone surrogate, which SQLite would refuse."""
    return text.encode(errors="backslashreplace").decode()
