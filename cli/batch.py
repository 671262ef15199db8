"""`run --batch`: a line of output for each line of input, in order."""

import codecs
import json
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from tokenglass.cli import exit_status
from tokenglass.cli.answer import Answer, Answerer
from tokenglass.cli.output import say
from tokenglass.cli.prompt import Prompted, note_images, user_message, with_requested
from tokenglass.configs import MIB, InputError, Settings, one_line
from tokenglass.configs.files import decode_text
from tokenglass.engine.errors import CannotLoad
from tokenglass.engine.text.parser import split
from tokenglass.engine.text.requests import messages_in

_LINE_LIMIT = 96 * MIB  # as for a messages file
_ID_KEYS = ("id", "custom_id")


class Batch:
    """Answers the lines of a file, or of stdin for "-". A line that fails costs only itself."""

    def __init__(self, path: Path, settings: Settings, answerer: Answerer, *, as_json: bool) -> None:
        self.exit_status = 0
        self.answered = False  # the model has taken a prompt
        self._path = path
        self._settings = settings
        self._answerer = answerer
        self._as_json = as_json
        self._has_loaded = False

    def run(self) -> None:
        """Raises InputError or EngineError only for what would cost every line, such as a model that does not load."""
        line_count = 0
        for number, line in _lines(self._path):
            line_count += 1
            self._answer_line(number, line)
            if self._answerer.cancellation.cancelled:
                return
        if not line_count:
            raise InputError(f"{self._path} holds no prompt")

    def _answer_line(self, number: int, line: bytes) -> None:
        labels: dict[str, Any] = {"line": number}
        notices: list[str] = []
        try:
            value = _parse(line)
            if isinstance(value, dict):
                labels |= {key: value.pop(key) for key in _ID_KEYS if key in value}
                value = value.get("body", value)  # where a line of OpenAI's batch files has its request
            answer = self._answerer.answer(self._prompted(value, notices), notices)
        except CannotLoad as error:
            if not self._has_loaded:
                raise
            self._fail(labels, error, exit_status.BAD_INPUT)
        except InputError as error:
            self._fail(labels, error, exit_status.BAD_INPUT)
        else:
            self._conclude(labels, answer)

    def _prompted(self, value: Any, notices: list[str]) -> Prompted:
        if isinstance(value, str):
            return Prompted([user_message([value], [], raw=self._settings.raw)], self._settings, [])
        if not isinstance(value, dict) or "messages" not in value:
            raise InputError('it is neither a string nor an object with "messages"')
        messages, requested = messages_in(value, "its request", self._path.parent, notices.append)
        note_images(messages, notices.append)
        return Prompted(
            messages, with_requested(self._settings, requested, messages, "its request", notices.append), []
        )

    def _conclude(self, labels: dict[str, Any], answer: Answer) -> None:
        recording = answer.recording
        self._has_loaded = self._has_loaded or recording.loaded is not None
        self.answered = self.answered or recording.prompt is not None
        if answer.error and not self._has_loaded:
            raise answer.error
        report = labels | answer.report()
        if answer.error:
            is_bad_input = isinstance(answer.error, InputError)
            self._fail(report, answer.error, exit_status.BAD_INPUT if is_bad_input else exit_status.ENGINE_FAILED)
        elif self._as_json:
            self._print(report)
        else:
            is_answered = not recording.calls and not self._answerer.cancellation.cancelled
            self._print(split(recording.parts).answer if is_answered else None)
            for call in recording.calls:
                say(f"line {labels['line']}: it ends with a call that was not run: {call.name}({call.arguments})")
            self._answerer.say_findings(recording, prefix=f"line {labels['line']}: ")

    def _fail(self, report: dict[str, Any], error: Exception, status: int) -> None:
        self.exit_status = max(self.exit_status, status)
        report["error"] = str(error)
        self._print(report if self._as_json else None)
        say(f"line {report['line']}: {one_line(str(error))}")

    def _print(self, value: Any) -> None:
        text = json.dumps(value, default=vars, ensure_ascii=self._as_json)
        self._answerer.print_text(f"{text}\n")


def _lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with its number, as soon as it has come."""
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            for number, line in enumerate(iter(lambda: _read_line(file), b""), start=1):
                if number == 1 and line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                    decode_text(line, str(path))  # which refuses the whole file, and says how to save it
                if line.removeprefix(codecs.BOM_UTF8).strip():
                    yield number, line
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _read_line(file: BinaryIO) -> bytes:
    """One line. Of one that is over the limit, the rest is skipped."""
    line = file.readline(_LINE_LIMIT + 1)
    rest = line
    while len(rest) > _LINE_LIMIT and not rest.endswith(b"\n"):
        rest = file.readline(_LINE_LIMIT + 1)
    return line


def _parse(line: bytes) -> Any:
    if len(line) > _LINE_LIMIT:
        raise InputError(f"it is over the limit of {_LINE_LIMIT // MIB} MiB")
    try:
        return json.loads(decode_text(line, "it"))
    except json.JSONDecodeError as error:
        raise InputError(f'it is not JSON ({error.msg} at column {error.colno}); write a prompt as "text"') from None
    except (ValueError, RecursionError):
        raise InputError("its JSON is nested too deeply, or holds a number that is too long") from None
