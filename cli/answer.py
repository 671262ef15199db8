"""Answering one prompt for `run`: a reply, and under --mcp further replies to the results of its calls."""

import json
import sys
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tokenglass.cli.output import Status, first_interrupt, say
from tokenglass.cli.prompt import Prompted
from tokenglass.cli.saved_reply import SavedReply, save_result
from tokenglass.configs import EngineError, InputError, one_line, visible
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Backend, Interrupted, Message, Request
from tokenglass.engine.conversations.tree import Conversation
from tokenglass.engine.errors import NoTemplate
from tokenglass.engine.events import Done, Event, Log, Notice, Progress, Prompt, Token
from tokenglass.engine.request import Cancellation
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.tools.toolbox import Outcome, Toolbox

_BASE_MODEL = "This model has no chat template, so it is taken for a base model and continues the text, as with --raw."
_RESULT_EXCERPT = 200  # characters


@dataclass
class Answer:
    """The last reply to a prompt, and the rounds of calls that led to it."""

    recording: Recording
    rounds: list[dict[str, Any]] = field(default_factory=list)
    conversation_id: str | None = None
    error: EngineError | InputError | None = None

    def report(self) -> dict[str, Any]:
        """What `run --json` prints."""
        return {**self.recording.report(), "conversation": self.conversation_id, "rounds": self.rounds}


class Answerer:
    """Answers prompts on one backend. Whatever stops a reply, it still gets its end in its trace and conversation."""

    def __init__(self, backend: Backend, toolbox: Toolbox | None, *, streams: bool, verbose: bool) -> None:
        self.cancellation = Cancellation()
        self.status = Status()
        self.signals: list[int] = []
        self.output_error: OSError | None = None
        self._backend = backend
        self._toolbox = toolbox
        self._streams = streams
        self._verbose = verbose

    def answer(self, prompted: Prompted, notices: list[str], conversation: Conversation | None = None) -> Answer:
        """Reply until the model calls no tool that may run. `notices` are what reading the input gave.

        Raises InputError if the prompt is refused, which leaves the conversation as it was.
        """
        with first_interrupt(self.cancellation.cancel, self._backend.kill) as self.signals:
            try:
                answer = self._reply(prompted, notices, conversation, [])
            except NoTemplate:
                if "raw" in prompted.settings.origins:
                    raise
                prompted = prompted._replace(settings=prompted.settings.taking({"raw": True}, Origin.NO_TEMPLATE))
                answer = self._reply(prompted, [*notices, _BASE_MODEL], conversation, [])

            while True:
                outcomes = self._run_calls(answer, prompted, conversation)
                if outcomes:
                    answer.rounds.append(_round_report(answer.recording, outcomes))
                if not outcomes or self.cancellation.cancelled:
                    return answer
                messages = [] if conversation else _with_results(answer.recording, outcomes)
                conversation_id = answer.conversation_id
                answer = self._reply(Prompted(messages, prompted.settings, []), [], conversation, answer.rounds)
                answer.conversation_id = answer.conversation_id or conversation_id

    def _reply(
        self, prompted: Prompted, notices: list[str], conversation: Conversation | None, rounds: list[dict[str, Any]]
    ) -> Answer:
        """Record one reply. Once tools have run, a refusal is part of the answer, which must still tell of them."""
        if self._toolbox:
            after_result = bool(rounds) or prompted.messages[-1].role == "tool"
            settings = self._toolbox.offered_in(prompted.settings, after_result=after_result)
            prompted = prompted._replace(settings=settings)
        saved_reply = SavedReply(conversation, prompted) if conversation else None
        recording = Recording(request=Request(prompted.messages, prompted.settings))
        if saved_reply:
            recording = saved_reply.recording
        recording.request = replace(recording.request, cancellation=self.cancellation)
        answer = Answer(recording, rounds)

        def listen(event: Event) -> None:
            self._show(event, file_count=len(prompted.attachments))
            if saved_reply:
                saved_reply.listen(event)

        for notice in map(Notice, notices):
            recording.add(notice)
            self.status(notice)
        try:
            record(self._backend, recording, listen)
        except (EngineError, InputError) as error:
            if isinstance(error, InputError) and not rounds:
                raise
            answer.error = error
            recording.error = str(error)
        finally:  # also after a second Ctrl+C
            if saved_reply and recording.prompt:
                answer.conversation_id = saved_reply.finish()
            elif saved_reply:
                saved_reply.retract()
        return answer

    def _show(self, event: Event, file_count: int) -> None:
        if isinstance(event, Token | Done) and self._streams:
            self.print_text(event.text)
        elif isinstance(event, Log) and self._verbose:
            self._say(event.text)
        elif isinstance(event, Prompt) and event.ids and file_count:
            files = "its file" if file_count == 1 else f"its {file_count:,} files"
            self._say(f"The prompt takes {len(event.ids):,} tokens with {files}.")
        else:
            self.status(event)

    def print_text(self, text: str) -> None:
        self.status.clear()
        try:
            print(visible(text) if sys.stdout.isatty() else text, end="", flush=True)
        except OSError as error:
            self.output_error = self.output_error or error
            self.cancellation.cancel()

    def _say(self, message: str) -> None:
        self.status.clear()
        say(message)

    def _run_calls(self, answer: Answer, prompted: Prompted, conversation: Conversation | None) -> list[Outcome]:
        """Run a reply's calls in order, or none if one of them may not run."""
        toolbox = self._toolbox
        recording = answer.recording
        calls = [call for call in recording.calls if call.closed]
        is_whole = recording.done is not None and recording.done.ended
        if not toolbox or not calls or not is_whole or self.cancellation.cancelled:
            return []
        refusal = _why_not_run(toolbox, calls, answer, prompted)
        if self._streams:
            self.print_text("\n")
        if refusal:
            recording.add(Notice(refusal))
            self.status(Notice(refusal))
            return []
        self.say_findings(recording)
        outcomes = []
        with suppress(Interrupted):
            for call in calls:
                self.cancellation.check()
                outcomes.append(self._run_call(toolbox, call))
                if conversation:
                    save_result(conversation, outcomes[-1])
        return outcomes

    def _run_call(self, toolbox: Toolbox, call: ToolCall) -> Outcome:
        self._say(f"tool call: {call.name}({one_line(call.arguments)})")
        self.status(Progress(f"Running {call.name}"))
        outcome = toolbox.run(call, self.cancellation)
        self._say(f"{'tool failed' if outcome.failed else 'tool result'}: {one_line(outcome.text, _RESULT_EXCERPT)}")
        if outcome.cut:
            self._say(f"note: {outcome.cut:,} characters of that result are cut; --max-result raises the limit.")
        return outcome

    def say_findings(self, recording: Recording, prefix: str = "") -> None:
        ending = _unusual_ending(recording)
        for sentence in [ending, *recording.unchecked]:
            if sentence:
                self._say(f"{prefix}note: {sentence}")
        for finding in recording.findings:
            explanation = f"{finding.message} {finding.cause} {finding.advice}"
            self._say(f"{prefix}{finding.kind} at {finding.start}-{finding.end}: {explanation}")
        if self._verbose:
            from tokenglass.diagnostics.traces.report import summary

            self._say(summary(recording))


def _why_not_run(toolbox: Toolbox, calls: list[ToolCall], answer: Answer, prompted: Prompted) -> str | None:
    if len(answer.rounds) >= toolbox.limits.rounds:
        return f"The last calls were not run: the limit is {toolbox.limits.rounds} rounds, and --max-rounds raises it."
    for call in calls:
        if not toolbox.answers_unasked(call, prompted.settings):
            name = json.dumps(call.name)
            if call.name in toolbox.tools:
                return f"The last calls were not run: --allow-tool {name} would allow that tool."
            return f"The last calls were not run: no server has {name}, so its result comes from --result."
    return None


def _with_results(recording: Recording, outcomes: list[Outcome]) -> list[Message]:
    results = [outcome.message for outcome in outcomes]
    return [*recording.request.messages, Message("assistant", recording.parts), *results]


def _round_report(recording: Recording, outcomes: list[Outcome]) -> dict[str, Any]:
    report = recording.report()
    results = [{**outcome.figures(), "content": outcome.text} for outcome in outcomes]
    return {**{key: report[key] for key in ("content", "tool_calls", "usage", "findings", "trace")}, "results": results}


def _unusual_ending(recording: Recording) -> str | None:
    """Why the reply ended, if neither the model nor the user's limit ended it."""
    if recording.finish_reason == "loop":
        return "the reply was stopped because it was looping; --no-stop-loops lets it run"
    if recording.finish_reason != "context":
        return None
    ending = "the reply ended because the context is full"
    has_fixed_size = recording.remote or recording.request.settings.context
    return f"{ending}; raise -c" if has_fixed_size else ending
