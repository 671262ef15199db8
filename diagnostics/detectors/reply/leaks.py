"""A tool call or reasoning that arrived as the text of the answer, in the markers of any family."""

import re
from collections.abc import Collection

from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.window import character_at, excerpt, topic

_CODE = re.compile(
    r"""
      ^[ \t]{0,12} (`{3,}|~~~) (?s:.*?) (?:\1|\Z)   # a block, which may be unfinished
    | (?<!`) `{1,2} [^`\n]{1,300} `                 # inline
    """,
    re.MULTILINE | re.VERBOSE,
)
_TOPIC_CONTEXT = 300  # characters on each side of a leak, in which a reply may show that it is about such markers

# Tool calls.
_NAME = r"[A-Za-z_][\w.:/-]{0,127}+"
_NAME_KEY = r"""["'](?:name|tool_name|tool|function)["']\s*+:\s*+["']"""
_ARGUMENTS_KEY = r"""["'](?:arguments|parameters|args|input)["']\s*+:"""
_TAG_WORDS = "tool.?call|function.?call|tools?_prefix|python_tag|start_action|invoke_tool"
_OPENING_TAG = rf"(?i:<(?!/)[^<>\s]{{0,20}}?(?:{_TAG_WORDS})[^<>\s]{{0,30}}>)"
_CALL_OPENER = rf"{_OPENING_TAG}|\[TOOL_CALLS\]|functools(?=\[\{{)"
_JSON_OR_TAG = r"""\s*+(?:\[?\s*+\{\s*+["']|<[^/])"""
_NAME_THEN_ARGUMENTS = rf"\n?\[?{_NAME}\s*+(?:[<{{(]|\[[AC])"  # the last is [ARGS] or [CALL_ID]
MARKED_CALL = re.compile(
    "|".join(
        (
            rf"(?:{_CALL_OPENER})(?:{_JSON_OR_TAG}|{_NAME_THEN_ARGUMENTS})",
            rf"<function={_NAME}>\s*+[<{{]",
            rf'<[^<>\s]{{0,12}}(?:invoke|function) name="{_NAME}">\s*+[<\]]',
            rf"to=functions\.{_NAME}[^\n{{]{{0,60}}\{{",
            r'<\|open\|>call tool="',
            rf"\bcall:{_NAME}\{{\w+:",
            r"<arg_key>\w+</arg_key>",
            r"</(?:parameter|function)>\s*+</(?:function|tool_call)>",  # the end of a call whose start was parsed
        )
    )
)
_LEFTOVER_TAG = re.compile(r"(?:^|(?<=[}\]]))\s{0,4}</?(?:\w+:)?tool_calls?>\s*+\Z", re.MULTILINE)

_START_OF_CODE_BLOCK = re.compile(r"""```\w*\n[\s\[{]*(?:"[\w\s":,\[]*)?\Z""")  # and of the JSON around a call
_CODE_BLOCK_LOOKBACK = 80  # characters
_WORDS_IN_A_LONG_REPLY = 30
_WORDS_OF_PROSE = 3  # after a call, so many mean that the reply goes on

_EXAMPLE_WORDS = (
    r"for example|an example|example of|e\.g\.|looks? like|like (?:this|so)|such as|syntax"
    r"|(?:call|this|that|the|following) format|would (?:emit|write|output|respond|look)"
)
_EXAMPLE_TOPIC = topic(_EXAMPLE_WORDS)
# An agent that mends a parser or a template calls tools too, so those words count only where prose follows the call.
_EXPLANATION_TOPIC = topic(rf"{_EXAMPLE_WORDS}|template|pars(?:er|ing)|(?:tag|marker)s?\b|wrap")
_TOOL_CALLS_TOPIC = topic(r"(?:tool|function)[ _-]call")
_QUESTION_CHARACTERS = 400  # at the end of the prompt

# Reasoning.
_REASONING_START = r"<(?:\w+:)?think>|\[THINK\]|<\|channel>thought|<\|channel\|>analysis|<\|START_THINKING\|>"
_REASONING_END = r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]|<channel\|>|<\|END_THINKING\|>|<\|inner_suffix\|>|◁/think▷"
_REASONING_MARKER = re.compile(
    rf"""
      (?P<end> {_REASONING_END} )
    | (?<![^\n]) (?:{_REASONING_START})                         # at the start of a line
    | (?P<stripped> (?<=[^\s"']) assistant(?:final|analysis) )  # a change of channel, without its control tokens
    | \Athought\n (?=\S)
    """,
    re.VERBOSE,
)
_MARKER_LOOKBACK = 12  # characters
_END_OF_SENTENCE = re.compile(r"""(?:\A|\n|(?<!\.\.)(?<!\n\d)[.!?:;。！？)\]}"”]) *\Z""")
_END_OF_WORD = re.compile(r"(?<!>)\b[a-zA-Z0-9]+\Z")
_START_OF_ANSWER = re.compile(r"[a-zA-Z0-9\n]|\Z")
_SENTENCE_GOES_ON = re.compile(r"""[,.;:!)?"'”’*|]| (?:[a-z]|[–—(|-])""")
_REASONING_TOPIC = topic(
    r"(?:think|thinking|reasoning|closing|opening|end)>? (?:tag|block|token|marker|parser)|chat template|special token"
)


def _mask_code(text: str) -> str:
    """The text with filler of the same length in place of its code, so that indexes still hold."""
    return _CODE.sub(lambda code: "_" * (len(code[0]) - 1) + "`", text)


def call_leak(text: str, tools: Collection[str] = (), prompt: str = "") -> Finding | None:
    """The first tool call in an answer's text, unless the answer only shows or explains one.

    `tools` are the names that were offered, and `prompt` is what the messages hold.
    """
    masked = _mask_code(text)
    marked = MARKED_CALL.search(masked)
    unmarked = None
    if tools:
        marked = marked or _LEFTOVER_TAG.search(masked)
        unmarked = _find_unmarked_call(text, masked, tools)
    matches = [match for match in (marked, unmarked) if match]
    if not matches:
        return None
    first = min(matches, key=re.Match.start)
    start = first.start()
    last_bracket = max(text.rfind(bracket) for bracket in ">})]")
    end = max(first.end(), last_bracket + 1)

    ends_reply = len(text[end:].split()) < _WORDS_OF_PROSE
    names_a_tool = any(name in text[start:end] for name in tools)
    is_certain = marked and ends_reply and names_a_tool
    if not is_certain and _is_example(text, start, end, ends_reply):
        return None
    if not tools and _invites_calls_as_text(prompt):
        return None
    return Finding(
        "tool_call_leak",
        start,
        end,
        message=f"A tool call arrived as text: {excerpt(text[start:end].strip())}.",
        cause="The parser did not take it for a call: it lacks this model's format, or the model strayed from that.",
        advice="Run `tokenglass why`, or `tokenglass doctor --only tools`.",
    )


def _unmarked_call_pattern(tools: Collection[str]) -> re.Pattern[str]:
    """A call with its markers stripped. Only the name of a tool that was offered tells it from other JSON or code."""
    any_tool = "|".join(map(re.escape, tools))
    name = rf"(?:functions\.|default_api\.)?(?:{any_tool})"
    return re.compile(
        rf"""
          \{{ [^{{}}]{{0,80}}? {_NAME_KEY}{name}["'] \s*+,\s*+ {_ARGUMENTS_KEY}  # JSON, the name first
        | \{{ \s*+ {_ARGUMENTS_KEY} (?s:.{{1,2000}}?) {_NAME_KEY}{name}["']      # JSON, the arguments first
        | \b{name}:\d+ \s*+ \{{                                                 # with the call's number
        | (?i: \[ (?:tool[ _-]?(?:call|use)|calling(?:[ ]tool)?|function[ _-]call) :?[ ] )  # as a transcript has it
          {name} \s*+ (?: \( | \{{ | with[ ]arg )
        | <{name}> \s*+ (?: <\w+> | \{{ )                                       # as a tag
        | ^[ \t]{{0,8}} (?: \[ | print\( | \{{\s*+" | Action:[ ] )? {name}      # at the start of a line, and then:
          (?: ":\s*+\{{ | \s*+\{{\s*+"                                          # JSON
            | \s*+Action[ ]Input:
            | \( (?: \w+= | \{{ | (?=\)\]) ) [^\n]* [)\]]$                      # Python's arguments
          )
        """,
        re.MULTILINE | re.VERBOSE,
    )


def _find_unmarked_call(text: str, masked: str, tools: Collection[str]) -> re.Match[str] | None:
    """A call outside code; or in a short reply that ends with a block of code, one that opens a block."""
    pattern = _unmarked_call_pattern(tools)
    call = pattern.search(masked)
    if call:
        return call
    if not text.rstrip().endswith("```") or len(masked.split()) >= _WORDS_IN_A_LONG_REPLY:
        return None
    call = pattern.search(text)
    if not call:
        return None
    lead = text[max(0, call.start() - _CODE_BLOCK_LOOKBACK) : call.start()]
    return call if _START_OF_CODE_BLOCK.search(lead) else None


def _is_example(text: str, start: int, end: int, ends_reply: bool) -> bool:
    """Whether the words around a call present it as an example."""
    before = text[max(0, start - _TOPIC_CONTEXT) : start]
    after = text[end : end + _TOPIC_CONTEXT]
    words = _EXAMPLE_TOPIC if ends_reply else _EXPLANATION_TOPIC
    return words.search(f"{before} {after}".lower()) is not None


def _invites_calls_as_text(prompt: str) -> bool:
    """Whether the client reads calls from the text itself, or the user asked about them."""
    if MARKED_CALL.search(prompt) or re.search(_OPENING_TAG, prompt):
        return True
    return _TOOL_CALLS_TOPIC.search(prompt[-_QUESTION_CHARACTERS:].lower()) is not None


def reasoning_leak(text: str, prompt: str = "") -> Finding | None:
    """The first reasoning in an answer's text, unless the answer only mentions a marker or the prompt has it too.

    `text` is the answer, without any reasoning that was set apart from it.
    """
    for marker in _REASONING_MARKER.finditer(_mask_code(text)):
        if _is_mentioned(text, marker) or marker[0] in prompt:
            continue
        context = text[max(0, marker.start() - _TOPIC_CONTEXT) : marker.end() + _TOPIC_CONTEXT]
        if not _REASONING_TOPIC.search(context.lower()):
            return _reasoning_finding(text, marker)
    return None


def _is_mentioned(text: str, marker: re.Match[str]) -> bool:
    """Whether a marker is part of a sentence.

    One that really ends a thought follows a line or a sentence, or else touches the words around it.
    """
    start, end = marker.span()
    if marker[0].startswith(("<", "[")) and _SENTENCE_GOES_ON.match(text, end):
        return True
    if not marker["end"]:
        return False
    before = text[max(0, start - _MARKER_LOOKBACK) : start]
    if _END_OF_WORD.search(before) and _START_OF_ANSWER.match(character_at(text, end)):
        return False
    if start > _MARKER_LOOKBACK:
        before = "x" + before  # so that where it was cut does not pass for the start of the text
    return _END_OF_SENTENCE.search(before) is None


def _reasoning_finding(text: str, marker: re.Match[str]) -> Finding:
    """A finding that spans the reasoning which this marker ends or starts."""
    if marker["end"] or marker["stripped"]:
        start = len(text) - len(text.lstrip())
        end = marker.end()
        direction = "up to"
    else:
        closer = re.compile(_REASONING_END).search(text, marker.end())
        start = marker.start()
        end = closer.end() if closer else len(text)
        direction = "from"
    return Finding(
        "reasoning_leak",
        start,
        end,
        message=f"The answer holds reasoning, {direction} {marker[0].strip()}.",
        cause="The parser does not know this marker, or that the template had already opened the reasoning.",
        advice="Run `tokenglass why`, or `tokenglass doctor --only reasoning`; check the server's reasoning format.",
    )
