"""One MCP server, through the official SDK. The SDK is asynchronous, and runs on a portal's thread."""

import asyncio
import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TextIO, TypeVar, cast

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, ConnectionClosedError, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tokenglass.configs import EngineError, one_line
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.request import Cancellation
from tokenglass.engine.tools.server_file import ServerEntry

T = TypeVar("T")

_LEAST_SECONDS_TO_START = 60  # npx and uvx download a server on its first start
_POLL_SECONDS = 0.05  # on Windows, Ctrl+C ends no wait
_STDERR_TAIL_BYTES = 2000
_LONGEST_REASON = 300  # characters

for _logger in ("mcp", "client"):  # the SDK logs tracebacks, which would be drawn over the chat
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class Connection:
    """A server that is started when it is needed, and again after it has died or hung. No call is ever repeated."""

    def __init__(self, name: str, entry: ServerEntry, portal: BlockingPortal, timeout: float) -> None:
        self.name = name
        self._entry = entry
        self._portal = portal
        self._timeout = timeout
        self._client: Client | None = None
        self._session: Future[None] | None = None  # the task that keeps the client open
        self._stderr = tempfile.TemporaryFile("a+", encoding="utf-8", errors="replace")  # noqa: SIM115

    def list_tools(self) -> list[dict[str, Any]]:
        """Each tool's name, description and schema. Raises EngineError."""
        cancellation = Cancellation()
        client = self._connected(cancellation)
        tools = self._wait(lambda: _all_tools(client), self._timeout, cancellation)
        return [{"name": tool.name, "description": tool.description, "parameters": tool.input_schema} for tool in tools]

    def call(self, tool: str, arguments: dict[str, Any], cancellation: Cancellation) -> tuple[str, bool]:
        """A tool's result as text, and whether the tool calls it an error. Raises EngineError or Interrupted."""
        client = self._connected(cancellation)
        result = self._wait(lambda: client.call_tool(tool, arguments), self._timeout, cancellation)
        return _as_text(result), result.is_error

    def disconnect(self) -> None:
        """Have the SDK end the server. Closing the portal waits for that."""
        if self._session:
            self._session.cancel()
        self._session = None
        self._client = None

    def close(self) -> None:
        self.disconnect()
        self._stderr.close()

    def _connected(self, cancellation: Cancellation) -> Client:
        if self._client and self._session and not self._session.done():
            return self._client
        self._stderr.truncate(0)
        opened: Future[Client] = Future()
        self._session = self._portal.start_task_soon(self._keep_open, opened)
        seconds = max(self._timeout, _LEAST_SECONDS_TO_START)
        try:
            self._client = self._wait(lambda: asyncio.shield(asyncio.wrap_future(opened)), seconds, cancellation)
        except BaseException:
            self.disconnect()
            raise
        return self._client

    async def _keep_open(self, opened: Future[Client]) -> None:
        """Hold the client in a task of its own, since the SDK cancels the task that holds it when a transport fails."""
        try:
            async with Client(self._transport()) as client:
                opened.set_result(client)
                await anyio.sleep_forever()
        except Exception as error:
            if not opened.done():
                opened.set_exception(error)

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        entry = self._entry
        async with AsyncExitStack() as stack:
            if entry.command:
                command = os.path.expanduser(entry.command)
                parameters = StdioServerParameters(command=command, args=entry.args, env=entry.env, cwd=entry.cwd)
                transport = stdio_client(parameters, errlog=cast(TextIO, self._stderr))  # on Windows, a wrapper
            elif entry.type == "sse":
                transport = sse_client(entry.url, entry.headers)
            else:
                http = await stack.enter_async_context(httpx2.AsyncClient(headers=entry.headers, timeout=None))
                transport = streamable_http_client(entry.url, http_client=http)
            yield await stack.enter_async_context(transport)

    def _wait(self, work: Callable[[], Awaitable[T]], seconds: float, cancellation: Cancellation) -> T:
        """Do some work on the portal. A server that fails to answer is ended, so that the next call gets a new one."""

        async def bounded_work() -> T:
            with anyio.fail_after(seconds):
                return await work()

        future = self._portal.start_task_soon(bounded_work)
        while not future.done():
            if cancellation.cancelled:
                future.cancel()
                raise Interrupted
            wait([future], _POLL_SECONDS)
        try:
            return future.result()
        except TimeoutError:
            self.disconnect()
            raise EngineError(f"the MCP server {self.name} gave no answer in {seconds:g} s") from None
        except Exception as error:  # the SDK passes on the errors of its transports, often in groups
            cause = _innermost(error)
            has_answered = isinstance(cause, MCPError) and not isinstance(cause, ConnectionClosedError)
            if not has_answered:
                self.disconnect()
            raise EngineError(f"the MCP server {self.name} {self._failure(cause)}") from None

    def _failure(self, cause: BaseException) -> str:
        """What happened, to follow the server's name. It leaves out the address, which may hold a key."""
        if isinstance(cause, OSError) and self._entry.command:
            return f"cannot be started: {cause.strerror}: {cause.filename or self._entry.command}"
        if isinstance(cause, httpx2.HTTPStatusError):
            return f"answered HTTP {cause.response.status_code}"
        if isinstance(cause, ConnectionClosedError):
            last_line = self._last_line_of_stderr()
            return f"ended: {last_line}" if last_line else "ended"
        return f"failed: {one_line(str(cause) or type(cause).__name__, _LONGEST_REASON)}"

    def _last_line_of_stderr(self) -> str:
        size = os.fstat(self._stderr.fileno()).st_size
        self._stderr.seek(max(0, size - _STDERR_TAIL_BYTES))
        lines = self._stderr.read().strip().splitlines()
        return one_line(lines[-1], _LONGEST_REASON) if lines else ""


async def _all_tools(client: Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _innermost(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _as_text(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    return "\n".join(map(_block_text, result.content))


def _block_text(block: types.ContentBlock) -> str:
    """A tool's message holds only text, so anything else is named."""
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
    return f"[The tool also returned {block.type} data, which is left out.]"
