"""A real MCP server, on the official SDK. It logs each call that it carries out to the file in $CALLS.

With a port as its argument, it serves HTTP on loopback instead of its standard streams.
"""

import os
import sys
import time

from mcp.server.mcpserver import Image, MCPServer

server = MCPServer("test")


def log(text):
    with open(os.environ["CALLS"], "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    log(f"add {a} {b}")
    return a + b


@server.tool()
def variable(name: str) -> str:
    """Read a variable of the environment."""
    return os.environ.get(name, "unset")


@server.tool()
def flood(length: int):
    """Return a long text and a picture."""
    return [Image(data=b"picture", format="png"), "x" * length]


@server.tool()
def hang() -> str:
    """Never answer."""
    log("hang")
    time.sleep(600)
    return ""


@server.tool()
def die() -> str:
    """End the server."""
    log("die")
    print("out of cheese", file=sys.stderr, flush=True)
    os._exit(1)


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
