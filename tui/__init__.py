"""The terminal interface, built on Textual: the chat (`app.py`) and the tap's list of exchanges (`tap.py`).

`Session` holds a chat's state. A key or a slash command goes through `routing` to an entry of `commands`, which runs a
function in `actions/`, which changes the session or opens one of `screens/`. Most of what is on the screen is drawn as
the styled lines of `lines.py` and not as nested widgets, so that a streaming reply is cheap to repaint.
"""
