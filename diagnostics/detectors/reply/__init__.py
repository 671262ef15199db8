"""Checks that need the whole reply, and often its request: tool calls, reasoning, schemas and a cut prompt."""
