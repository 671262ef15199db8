"""`tokenglass run`."""

import json
import sys
from typing import Annotated

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.options import EVERYTHING, Continue, Flags, Json, Resume, conversation_to_resume, with_settings
from tokenglass.cli.output import Status, first_interrupt, print_json, say
from tokenglass.cli.prompt import Files, Images, Messages, PromptArgument, read_conversation
from tokenglass.cli.saved_reply import SavedReply
from tokenglass.configs import EngineError, InputError, visible
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Request, connect
from tokenglass.engine.conversations.store import Store
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.conversations.turn import tool_results
from tokenglass.engine.events import Done, Event, Log, Notice, Token


@with_settings(*EVERYTHING)
def command(
    flags: Flags,
    prompt: PromptArgument = None,
    files: Files = None,
    messages: Messages = None,
    images: Images = None,
    save: Annotated[bool, typer.Option("--save", help="Save this as a new conversation.")] = False,
    last: Continue = False,
    resume: Resume = None,
    result: Annotated[list[str] | None, typer.Option(help="The result of the next open tool call. Repeatable.")] = None,
    as_json: Json = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Print llama.cpp's log and the figures.")] = False,
) -> None:
    """The reply streams to stdout. Findings go to stderr and do not change the exit status."""
    settings = flags.load()
    conversation_name = conversation_to_resume(last, resume)
    saves = save or conversation_name is not None
    flags.note_unused(*EVERYTHING, but=() if saves else ["resume_limit_mb"], server=bool(settings.url))
    notices: list[str] = []
    history, settings = read_conversation(
        settings, prompt, files, messages, images, notices.append, answering_calls=bool(result)
    )
    if result:
        if prompt or files or images or (messages and conversation_name):
            raise InputError("--result answers the calls that end --continue, --resume or --messages, with no prompt")
        with_open_calls = Store().load(conversation_name) if conversation_name else Conversation.of(history)
        history += tool_results(with_open_calls, result)

    saved_reply = SavedReply(conversation_name, history, settings) if saves else None
    recording = saved_reply.recording if saved_reply else Recording(request=Request(history, settings))
    run = _Run(recording, saved_reply, as_json, verbose)
    run.generate(notices)
    run.conclude()


class _Run:
    """One reply on its way to stdout. Whatever stops it, it still gets its end in the trace and the conversation."""

    def __init__(self, recording: Recording, saved_reply: SavedReply | None, as_json: bool, verbose: bool) -> None:
        self._recording = recording
        self._saved_reply = saved_reply
        self._as_json = as_json
        self._verbose = verbose
        self._status = Status()
        self._signals: list[int] = []
        self._output_error: OSError | None = None
        self._engine_error: EngineError | None = None
        self._conversation_id: str | None = None

    def generate(self, notices: list[str]) -> None:
        """Stream the reply, after the notices that reading the input gave."""
        request = self._recording.request
        with (
            connect(request.settings) as backend,
            self._status,
            first_interrupt(request.cancellation.cancel, backend.kill) as self._signals,
        ):
            for notice in map(Notice, notices):
                self._recording.add(notice)
                self._status(notice)
            try:
                record(backend, self._recording, self._listen)
            except EngineError as error:
                self._engine_error = error
            finally:  # also after a second Ctrl+C
                if self._saved_reply and self._recording.prompt:
                    self._conversation_id = self._saved_reply.finish()

    def _listen(self, event: Event) -> None:
        if isinstance(event, Token | Done) and not self._as_json:
            self._print_text(event.text)
        elif isinstance(event, Log) and self._verbose:
            self._status.clear()
            say(event.text)
        else:
            self._status(event)
        if self._saved_reply:
            self._saved_reply.listen(event)

    def _print_text(self, text: str) -> None:
        self._status.clear()
        try:
            print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)
        except OSError as error:
            self._output_error = self._output_error or error
            self._recording.request.cancellation.cancel()

    def conclude(self) -> None:
        """Print what follows the reply, then raise whatever stopped it."""
        if self._output_error:
            if self._conversation_id:
                say(f"note: the output was closed; the reply so far is saved in {self._conversation_id}")
        elif self._recording.prompt or not self._engine_error:
            self._print_outcome()
        if self._signals:
            raise typer.Exit(exit_status.after_signal(self._signals[0]))
        error = self._output_error or self._engine_error
        if error:
            raise error

    def _print_outcome(self) -> None:
        """Print the JSON report, or else the tool calls, notes and findings."""
        recording = self._recording
        if self._as_json:
            print_json({**recording.report(), "conversation": self._conversation_id})
            return
        has_only_calls = recording.calls and not recording.text
        if not recording.text.endswith("\n") and not has_only_calls:
            print(flush=True)
        for call in recording.calls:
            if call.text:
                say(f"tool call: {call.name}({call.arguments})")
            else:  # a server's call is no part of the text
                print(visible(json.dumps(call.as_openai(), ensure_ascii=False)))
        if self._conversation_id:
            say(f"saved in conversation {self._conversation_id}")
        ending = _unusual_ending(recording)
        if ending:
            say(f"note: {ending}")
        for sentence in recording.unchecked:
            say(f"note: {sentence}")
        for finding in recording.findings:
            say(f"{finding.kind} at {finding.start}-{finding.end}: {finding.message} {finding.cause} {finding.advice}")
        if self._verbose:
            from tokenglass.diagnostics.traces.report import summary

            say(summary(recording))


def _unusual_ending(recording: Recording) -> str | None:
    """Why the reply ended, if neither the model nor the user's limit ended it."""
    if recording.finish_reason == "loop":
        return "the reply was stopped because it was looping; --no-stop-loops lets it run"
    if recording.finish_reason != "context":
        return None
    ending = "the reply ended because the context is full"
    has_fixed_size = recording.remote or recording.request.settings.context
    return f"{ending}; raise -c" if has_fixed_size else ending
