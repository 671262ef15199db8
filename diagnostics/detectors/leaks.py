"""A tool call or reasoning that arrived as the text of the answer, in the markers of any family."""

import re
from collections.abc import Collection

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.window import excerpt, topic

_CODE = re.compile(r"^[ \t]*(`{3,}|~~~)(?s:.*?)(?:\1|\Z)|`{1,2}[^`\n]{1,300}`", re.MULTILINE)
_NAME, _ARGUMENTS = r"[A-Za-z_][\w.:/-]{0,127}+", r"""["'](?:arguments|parameters|args|input)["']\s*+:"""
_KEY = r"""["'](?:name|tool_name|tool|function)["']\s*+:\s*+["']"""
_WORDS = "tool.?call|function.?call|tools?_prefix|python_tag|start_action|invoke_tool"
_TAG = rf"(?i:<(?!/)[^<>\s]{{0,20}}?(?:{_WORDS})[^<>\s]{{0,30}}>)"
_NAMED = rf"\n?\[?{_NAME}\s*+(?:[<{{(]|\[[AC])"
_MARKED = re.compile(
    rf"""(?:{_TAG}|\[TOOL_CALLS\]|functools(?=\[\{{))(?:\s*+(?:\[?\s*+\{{\s*+["']|<[^/])|{_NAMED})"""
    rf"""|<function={_NAME}>\s*+[<{{]|<[^<>\s]{{0,12}}(?:invoke|function) name="{_NAME}">\s*+[<\]]"""
    rf"""|to=functions\.{_NAME}[^\n{{]{{0,60}}\{{|<\|open\|>call tool="|\bcall:{_NAME}\{{\w+:|<arg_key>\w+</arg_key>"""
    r"|</(?:parameter|function)>\s*+</(?:function|tool_call)>"
)
_LEFT_OVER = re.compile(r"(?:^|(?<=[}\]]))\s{0,4}</?(?:[\w]+:)?tool_calls?>\s*+\Z", re.MULTILINE)
_ABOUT_CALLS = topic(
    r"for example|an example|example of|e\.g\.|looks? like|such as|syntax|(?:call|this|that|the|following) format"
    r"|template|parser|parsing|(?:tags?|markers?)\b|would (?:emit|write|output|respond|look)|wrap"
)
_ENDS = r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<channel\|>|<\|END_THINKING\|>|<\|inner_suffix\|>|◁/think▷"
_STARTS = r"<(?:\w+:)?think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis|<\|START_THINKING\|>"
_REASONING = re.compile(rf"{_ENDS}|(?<![^\n])(?:{_STARTS})|(?<=[^\s\"'])assistant(?:final|analysis)|\Athought\n(?=\S)")
_IN_A_SENTENCE = re.compile(r"""[,.;:)?"'”’]| (?:[a-z]|[–—(-])""")
_ABOUT_REASONING = topic(
    r"(?:think|thinking|reasoning|closing|opening|end)>? (?:tag|block|token|marker|parser)|chat template|special token"
)


def _without_code(text: str) -> str:
    return _CODE.sub(lambda code: " " * len(code[0]), text)


def _unmarked(text: str, bare: str, tools: Collection[str]) -> re.Match[str] | None:
    """With its markers stripped, only the name of a tool that was offered tells a call from other JSON or code."""
    name = f"(?:functions\\.)?(?:{'|'.join(map(re.escape, tools))})"
    call = re.compile(
        rf"""\{{[^{{}}]{{0,80}}?{_KEY}{name}["']\s*+,\s*+{_ARGUMENTS}"""
        rf"""|\{{\s*+{_ARGUMENTS}(?s:.{{1,2000}}?){_KEY}{name}["']"""
        rf"""|^[ \t]{{0,8}}(?:\[|print\(|\{{\s*+")?{name}(?:":\s*+\{{|(?::\d+)?\s*+\{{\s*+"|\((?:\w+=|\{{|\)\]))""",
        re.MULTILINE,
    )
    return call.search(bare) or (
        call.search(text) if text.rstrip().endswith("```") and len(bare.split()) < 30 else None
    )


def call_leak(text: str, tools: Collection[str] = (), said: str = "") -> Finding | None:
    """`tools` are the names that were offered, and `said` is what the messages hold."""
    bare = _without_code(text)
    marked = _MARKED.search(bare) or (_LEFT_OVER.search(bare) if tools else None)
    plain = _unmarked(text, bare, tools) if tools else None
    if not (found := min(filter(None, [marked, plain]), key=lambda each: each.start(), default=None)):
        return None
    end = max(found.end(), *(text.rfind(char) + 1 for char in ">})]"))
    real = any(name in text[found.start() : end] for name in tools) and len(text[end:].split()) < 3
    around = f"{text[max(0, found.start() - 300) : found.start()]} {text[end : end + 300]}".lower()
    if _ABOUT_CALLS.search(around) and not (real and marked):
        return None
    if not tools and (_MARKED.search(said) or re.search(_TAG, said) or _ABOUT_CALLS.search(said[-400:].lower())):
        return None  # the client reads calls from the text itself, or the user asked about them
    cause = "The parser did not take it for a call: it lacks this model's format, or the model strayed from that."
    advice = "Run `tokenglass why`, or `tokenglass doctor --only tools`. llama-server needs --jinja."
    message = f"A tool call arrived as text: {excerpt(text[found.start() : end].strip())}."
    return Finding("tool_call_leak", found.start(), end, message, cause, advice)


def reasoning_leak(text: str, said: str = "") -> Finding | None:
    """`text` is the answer, without any reasoning that was set apart from it."""
    for found in _REASONING.finditer(_without_code(text)):
        start, end = found.span()
        around = text[max(0, start - 300) : end + 300].lower()
        if (
            found[0] in said
            or (found[0][0] in "<[" and _IN_A_SENTENCE.match(text, end))
            or _ABOUT_REASONING.search(around)
        ):
            continue
        closes = not re.match(f"{_STARTS}|thought", found[0])
        closer = re.compile(_ENDS).search(text, end)
        span = (len(text) - len(text.lstrip()), end) if closes else (start, closer.end() if closer else len(text))
        cause = "The parser does not know this marker, or that the template had already opened the reasoning."
        advice = "Run `tokenglass why`, or `tokenglass doctor --only reasoning`; check the server's reasoning format."
        message = f"The answer holds reasoning, {'up to' if closes else 'from'} {found[0].strip()}."
        return Finding("reasoning_leak", *span, message, cause, advice)
    return None
