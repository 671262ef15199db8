"""A tool call or reasoning that arrived as the text of the answer, in the markers of any family."""

import re
from collections.abc import Collection

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.window import excerpt, topic

_CODE = re.compile(r"^[ \t]{0,12}(`{3,}|~~~)(?s:.*?)(?:\1|\Z)|(?<!`)`{1,2}[^`\n]{1,300}`", re.MULTILINE)
_NAME, _ARGUMENTS = r"[A-Za-z_][\w.:/-]{0,127}+", r"""["'](?:arguments|parameters|args|input)["']\s*+:"""
_KEY = r"""["'](?:name|tool_name|tool|function)["']\s*+:\s*+["']"""
_WORDS = "tool.?call|function.?call|tools?_prefix|python_tag|start_action|invoke_tool"
_TAG = rf"(?i:<(?!/)[^<>\s]{{0,20}}?(?:{_WORDS})[^<>\s]{{0,30}}>)"
_BODY = rf"""\s*+(?:\[?\s*+\{{\s*+["']|<[^/])|\n?\[?{_NAME}\s*+(?:[<{{(]|\[[AC])"""
MARKED_CALL = re.compile(
    rf"(?:{_TAG}|\[TOOL_CALLS\]|functools(?=\[\{{))(?:{_BODY})"
    rf"""|<function={_NAME}>\s*+[<{{]|<[^<>\s]{{0,12}}(?:invoke|function) name="{_NAME}">\s*+[<\]]"""
    rf"""|to=functions\.{_NAME}[^\n{{]{{0,60}}\{{|<\|open\|>call tool="|\bcall:{_NAME}\{{\w+:|<arg_key>\w+</arg_key>"""
    r"|</(?:parameter|function)>\s*+</(?:function|tool_call)>"
)
_LEFT_OVER = re.compile(r"(?:^|(?<=[}\]]))\s{0,4}</?(?:\w+:)?tool_calls?>\s*+\Z", re.MULTILINE)
_SHOWING = (
    r"for example|an example|example of|e\.g\.|looks? like|like (?:this|so)|such as|syntax"
    r"|(?:call|this|that|the|following) format|would (?:emit|write|output|respond|look)"
)
# An agent that mends a parser or a template calls tools too, so those words count only where prose follows the call.
_AN_EXAMPLE, _EXPLAINED = topic(_SHOWING), topic(rf"{_SHOWING}|template|pars(?:er|ing)|(?:tag|marker)s?\b|wrap")
_ASKED_ABOUT = topic(r"(?:tool|function)[ _-]call")

_ENDS = r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<channel\|>|<\|END_THINKING\|>|<\|inner_suffix\|>|◁/think▷"
_STARTS = r"<(?:\w+:)?think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis|<\|START_THINKING\|>"
_REASONING = re.compile(
    rf"(?P<end>{_ENDS})|(?<![^\n])(?:{_STARTS})|(?P<bare>(?<=[^\s\"'])assistant(?:final|analysis))|\Athought\n(?=\S)"
)
_A_BREAK = re.compile(r"""(?:\A|\n|(?<!\.\.)(?<!\n\d)[.!?:;。！？)\]}"”]) *\Z""")
_IN_A_SENTENCE = re.compile(r"""[,.;:!)?"'”’*|]| (?:[a-z]|[–—(|-])""")
_ABOUT_REASONING = topic(
    r"(?:think|thinking|reasoning|closing|opening|end)>? (?:tag|block|token|marker|parser)|chat template|special token"
)


def _without_code(text: str) -> str:
    return _CODE.sub(lambda code: "_" * (len(code[0]) - 1) + "`", text)


def _unmarked(text: str, bare: str, tools: Collection[str]) -> re.Match[str] | None:
    """With its markers stripped, only the name of a tool that was offered tells a call from other JSON or code."""
    name = rf"(?:functions\.|default_api\.)?(?:{'|'.join(map(re.escape, tools))})"
    call = re.compile(
        rf"""\{{[^{{}}]{{0,80}}?{_KEY}{name}["']\s*+,\s*+{_ARGUMENTS}"""
        rf"""|\{{\s*+{_ARGUMENTS}(?s:.{{1,2000}}?){_KEY}{name}["']|\b{name}:\d+\s*+\{{|<{name}>\s*+(?:<\w+>|\{{)"""
        rf"""|^[ \t]{{0,8}}(?:\[|print\(|\{{\s*+"|Action: )?{name}"""
        r"""(?:":\s*+\{|\s*+\{\s*+"|\s*+Action Input:|\((?:\w+=|\{|(?=\)\]))[^\n]*[)\]]$)""",
        re.MULTILINE,
    )
    if found := call.search(bare):
        return found
    # A short reply that ends with a block of code which is nothing but the call.
    found = call.search(text) if text.rstrip().endswith("```") and len(bare.split()) < 30 else None
    lead = text[max(0, found.start() - 80) : found.start()] if found else ""
    return found if re.search(r"""```\w*\n[\s\[{]*(?:"[\w\s":,\[]*)?\Z""", lead) else None


def call_leak(text: str, tools: Collection[str] = (), said: str = "") -> Finding | None:
    """`tools` are the names that were offered, and `said` is what the messages hold."""
    bare = _without_code(text)
    marked = MARKED_CALL.search(bare) or (_LEFT_OVER.search(bare) if tools else None)
    plain = _unmarked(text, bare, tools) if tools else None
    if not (found := min(filter(None, [marked, plain]), key=lambda each: each.start(), default=None)):
        return None
    end = max(found.end(), *(text.rfind(char) + 1 for char in ">})]"))
    ends_reply = len(text[end:].split()) < 3
    around = f"{text[max(0, found.start() - 300) : found.start()]} {text[end : end + 300]}".lower()
    certain = marked and ends_reply and any(name in text[found.start() : end] for name in tools)
    if not certain and (_AN_EXAMPLE if ends_reply else _EXPLAINED).search(around):
        return None
    if not tools and (MARKED_CALL.search(said) or re.search(_TAG, said) or _ASKED_ABOUT.search(said[-400:].lower())):
        return None  # the client reads calls from the text itself, or the user asked about them
    cause = "The parser did not take it for a call: it lacks this model's format, or the model strayed from that."
    advice = "Run `tokenglass why`, or `tokenglass doctor --only tools`."
    message = f"A tool call arrived as text: {excerpt(text[found.start() : end].strip())}."
    return Finding("tool_call_leak", found.start(), end, message, cause, advice)


def _mentioned(text: str, found: re.Match[str]) -> bool:
    """A marker that ends a thought follows a line or a sentence, or else touches the words around it."""
    start, end = found.span()
    if found[0][0] in "<[" and _IN_A_SENTENCE.match(text, end):
        return True
    before = text[max(0, start - 12) : start]
    glued = re.search(r"(?<!>)\b[a-zA-Z0-9]+\Z", before) and re.match(r"[a-zA-Z0-9\n]|\Z", text[end : end + 1])
    return bool(found["end"]) and not (_A_BREAK.search("x" * (start > 12) + before) or glued)


def reasoning_leak(text: str, said: str = "") -> Finding | None:
    """`text` is the answer, without any reasoning that was set apart from it."""
    for found in _REASONING.finditer(_without_code(text)):
        start, end = found.span()
        if _mentioned(text, found) or found[0] in said:
            continue
        if _ABOUT_REASONING.search(text[max(0, start - 300) : end + 300].lower()):
            continue
        closes, closer = found["end"] or found["bare"], re.compile(_ENDS).search(text, end)
        span = (len(text) - len(text.lstrip()), end) if closes else (start, closer.end() if closer else len(text))
        cause = "The parser does not know this marker, or that the template had already opened the reasoning."
        advice = "Run `tokenglass why`, or `tokenglass doctor --only reasoning`; check the server's reasoning format."
        message = f"The answer holds reasoning, {'up to' if closes else 'from'} {found[0].strip()}."
        return Finding("reasoning_leak", *span, message, cause, advice)
    return None
