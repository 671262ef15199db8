"""The tools that Tokenglass can run, who may run them, and within what bounds."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenglass.configs import SPECS, EngineError, InputError, Settings
from tokenglass.configs.origins import Origin
from tokenglass.engine import structured
from tokenglass.engine.request import Cancellation
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import ToolResult

if TYPE_CHECKING:
    from tokenglass.engine.tools.connection import Connection
    from tokenglass.engine.tools.server_file import ServerEntry


class Limits(NamedTuple):
    rounds: int = 16  # replies with calls that run unasked, after one message of the user's
    seconds: float = 60  # for one call
    characters: int = 16_000  # of one result


class Tool(NamedTuple):
    connection: "Connection"
    name: str  # as its server knows it
    definition: dict[str, Any]  # as the model is shown it, in OpenAI's shape


@dataclass
class Outcome:
    """What came of a call. The model is sent `text`, also when the call failed."""

    call: ToolCall
    text: str
    failed: bool = False
    ms: float | None = None  # None if nothing was run
    cut: int = 0  # how many characters were over the limit

    @property
    def message(self) -> Message:
        return Message("tool", [ToolResult(self.text, self.call.id)])

    def figures(self) -> dict[str, Any]:
        return {"id": self.call.id, "name": self.call.name, "failed": self.failed, "ms": self.ms, "cut": self.cut}


class Toolbox:
    """The tools of some servers. Its calls block, and come from one thread at a time. It must be closed."""

    def __init__(self, servers: dict[str, "ServerEntry"], allowed: Iterable[str], limits: Limits) -> None:
        self.allowed = set(allowed)  # the tools that run without the user's yes
        self.limits = limits
        self.tools: dict[str, Tool] = {}  # by the name that the model calls
        self._servers = servers
        self._resources = ExitStack()

    def start(self, note: Callable[[str], object]) -> None:
        """Start the servers and list their tools. Raises EngineError or InputError."""
        from anyio.from_thread import start_blocking_portal

        from tokenglass.engine.tools.connection import Connection

        portal = self._resources.enter_context(start_blocking_portal())
        listed = []
        for server_name, entry in self._servers.items():
            connection = Connection(server_name, entry, portal, self.limits.seconds)
            self._resources.callback(connection.close)
            listed += [(connection, function) for function in connection.list_tools()]

        servers_with_name = Counter(function["name"] for _, function in listed)
        for connection, function in listed:
            own_name = function["name"]
            name = own_name if servers_with_name[own_name] == 1 else f"{connection.name}_{own_name}"
            try:
                (definition,) = json.loads(SPECS["tools"].check([function | {"name": name}]))
                if name in self.tools:
                    raise InputError("another tool has its name")
                self.tools[name] = Tool(connection, own_name, definition)
            except InputError as error:
                note(f"The tool {name} of {connection.name} is left out: {error}.")

        unknown = sorted(self.allowed.difference(self.tools))
        if unknown:
            raise InputError(f"--allow-tool names {unknown[0]}, and the tools are: {', '.join(self.tools) or 'none'}")

    def close(self) -> None:
        self._resources.close()

    def offered_in(self, settings: Settings, *, after_result: bool) -> Settings:
        """The settings with these tools too. Each replaces one of its name, such as a resumed conversation brings.

        A call is forced only until there is a result, or the model could never answer.
        """
        if not self.tools:
            return settings
        others = [tool for tool in json.loads(settings.tools or "[]") if tool["function"]["name"] not in self.tools]
        values: dict[str, Any] = {"tools": others + [tool.definition for tool in self.tools.values()]}
        if after_result and structured.must_call(settings):
            values["tool_choice"] = "auto"
        return settings.taking(values, Origin.MCP)

    def answers_unasked(self, call: ToolCall, settings: Settings) -> bool:
        """Whether a call gets its result without the user: its tool is allowed, or it is too wrong to run anything."""
        if call.name in self.tools:
            return call.name in self.allowed or call.values is None
        return call.name not in structured.functions(settings)  # the user gives the results of --tools

    def run(self, call: ToolCall, cancellation: Cancellation) -> Outcome:
        """Run a call, which the caller has found to be permitted. Any failure is its result. Raises Interrupted."""
        tool = self.tools.get(call.name)
        arguments = call.values
        if tool is None:
            return Outcome(call, f"Error: there is no tool named {json.dumps(call.name)}.", failed=True)
        if arguments is None:
            return Outcome(call, "Error: the arguments are not a JSON object.", failed=True)

        began = time.perf_counter()
        try:
            text, failed = tool.connection.call(tool.name, arguments, cancellation)
        except EngineError as error:
            text = f"Error: {error}"
            failed = True
        ms = round((time.perf_counter() - began) * 1000, 1)

        cut = max(0, len(text) - self.limits.characters)
        if cut:
            text = f"{text[: self.limits.characters]}\n[The result is cut here: {cut:,} more characters follow.]"
        return Outcome(call, text.encode(errors="replace").decode(), failed, ms, cut)
