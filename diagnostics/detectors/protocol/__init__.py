"""A server's response, as it was sent, against its API's specification and the request.

The engine's reader takes what it can from a malformed response, so that the reply is never lost. These rules read the
same bytes as strictly as the API's official client does. `rules.py` has the entry point.
"""

# After a violation in one of these, the text that the reader has put together is not what the model wrote.
GARBLING_FIELDS = frozenset({"choices[].index", "choices[].text", "delta.content", "tool_calls[].function.arguments"})
