"""Files that start `mcp_server.py`."""

import json
import sys
from pathlib import Path

SERVER = Path(__file__).with_name("mcp_server.py")


def entry(folder):
    return {"command": sys.executable, "args": ["-P", str(SERVER)], "env": {"CALLS": str(folder / "calls")}}


def server_file(folder, **servers):
    """An mcpServers file with these entries, or else with the test server."""
    file = folder / "mcp.json"
    file.write_text(json.dumps({"mcpServers": servers or {"test": entry(folder)}}))
    return file


def calls_made(folder):
    file = folder / "calls"
    return file.read_text().splitlines() if file.exists() else []
