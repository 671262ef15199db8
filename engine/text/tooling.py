"""How a chat template takes tools, calls and results, and how its model writes a call: all found by rendering."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from tokenglass.engine.markers import Calling, Framing, pieces
from tokenglass.engine.text.calls import ToolCall, short_id
from tokenglass.engine.text.conventions import ANSWER, ANSWERED, ASKED, QUESTION, THOUGHT, Conventions, Record
from tokenglass.engine.text.framing import common, derive
from tokenglass.engine.text.literals import DECODER, dumped, kinds, literal
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import split

RESULT = "RESULT0"
_NAMES, _IDS = ("FUNA", "FUNB", "FUNC"), ("IDENTITYA", "IDENTITYB", "IDENTITYC")
_STRINGS = {"KEYA": "VALA", "KEYB": "VALB"}
_SCHEMA: Record = {"type": "object", "properties": {key: {"type": "string", "description": "A"} for key in _STRINGS}}
TOOLS: list[Record] = [
    {"type": "function", "function": {"name": name, "description": "A", "parameters": _SCHEMA | {"required": []}}}
    for name in _NAMES
]
HERMES = Calling("object", ("<tool_call>\n",), ("\n</tool_call>\n<tool_call>\n",), "\n</tool_call>")
_PYTHONIC = Calling("python", ("<|tool_call_start|>[{name}",), (", {name}",), "]<|tool_call_end|>")
# For templates that show the tools and no past call. The key is in the source: LFM2's, and Granite 3's.
_UNWRITTEN = {"List of tools": _PYTHONIC, "<|tool_call|>": Calling("object", ("<|tool_call|>[",), (", ",), "]")}
# What models write beside their template's own form: gpt-oss puts the channel first, and Llama 3 may add a tag.
_TO, _CHANNEL = " to=functions.{name}", "<|channel|>commentary"
_HARMONY = product(
    ("", "<|end|><|start|>assistant"), (_CHANNEL + _TO, _TO + _CHANNEL), (" <|constrain|>json", " json", "")
)
_CHANNELS = tuple(f"{''.join(each)}<|message|>" for each in _HARMONY)


def _placed(text: str) -> str:
    for kind, words in {"name": _NAMES, "id": _IDS, "key": _STRINGS, "any": [r'(?<=[:"])\d(?!\w)']}.items():
        text = re.sub("|".join(words), f"{{{kind}}}", text)
    return text


def _bodies(text: str) -> Iterator[tuple[Any, int, int, Any]]:
    """Each place where the probe's arguments parse: its syntax, its span and its value."""
    end = 0
    for start in (found.start() for found in re.finditer("[{(]", text)):
        readers = {"json": DECODER.raw_decode, "python" if text[start] == "(" else "gemma": literal}
        for syntax, read in readers.items() if start >= end else ():
            with suppress(ValueError):
                value, stop = read(text, start)
                if value == _STRINGS or (syntax == "json" and _STRINGS in value.values()):
                    yield syntax if value == _STRINGS else "object", start, (end := stop), value
                    break


def _described(tool: Record) -> Record:
    parameters = tool["function"]["parameters"]
    given = ((key, each if isinstance(each, dict) else {}) for key, each in parameters["properties"].items())
    whole = {
        key: {"type": min(kinds(each) - {"null"}, default="string"), "description": ""} | each for key, each in given
    }
    return tool | {"function": tool["function"] | {"parameters": {"required": []} | parameters | {"properties": whole}}}


class Tooling:
    """`encoded` says that arguments go as JSON text, and `blank` is the content of a turn that only calls."""

    def __init__(self, template: Conventions) -> None:
        self.template, self.short_ids = template, False
        offers = ({"tools": TOOLS}, {"xml_tools": TOOLS}, {"functions": dumped(TOOLS)})
        shown = (name for each in offers for name in each if _NAMES[0] in (template.probe([ASKED], each) or ""))
        self.variable: str | None = next(shown, None)  # the one that shows the tools
        self._exacting = False  # it fails on a parameter that has no description or no type
        bare = TOOLS[0]["function"] | {"parameters": _SCHEMA | {"properties": {"a": {}}}}
        self._exacting = template.probe([ASKED], self.offer([TOOLS[0] | {"function": bare}])) is None
        for self.encoded, self.blank in product((False, True), (None, "")):
            text = self._probe([ASKED, self._calling(_STRINGS), self._result(_IDS[0])], True) and self._turn(_STRINGS)
            if "VALA" in text and not re.search(r"""\\"KEYA|'KEYA'|None""", text):
                break
        else:
            self.encoded, self.blank = False, ""
        self.shows_calls = "VALA" in self._turn(_STRINGS)
        self.parallel = self._turn(_STRINGS, _STRINGS).count("VALA") > 1
        beside = self._answered(_IDS[0])
        self.shows_both = ANSWER in beside and "VALA" in beside  # a turn's text, and its calls
        # gpt-oss refuses a turn that has reasoning, a text and calls.
        self.either = bool(beside and template.field and not self._answered(_IDS[0], {template.field: THOUGHT}))
        self.shows_results = RESULT in beside
        self.short_ids = self.shows_results and RESULT not in self._answered("call_" + _IDS[0])

    def offer(self, tools: list[Record]) -> Record:
        """The variables that show these tools."""
        tools = [_described(each) for each in tools] if self._exacting else tools
        return {"tools": tools, self.variable or "tools": dumped(tools) if self.variable == "functions" else tools}

    def record(self, call: ToolCall) -> Record:
        """A template may go through the arguments, so those that do not parse stand under a key of their own."""
        values = {"unparsed": call.arguments} if call.values is None else call.values
        function = {"name": call.name, "arguments": (call.arguments or "{}") if self.encoded else values}
        return {"id": self.id(call.id), "type": "function", "function": function}

    def id(self, given: str) -> str:
        return short_id(given) if self.short_ids and not re.fullmatch("[a-zA-Z0-9]{9}", given) else given

    def _probe(self, records: list[Record], prompt: bool) -> str:
        variables = self.offer(TOOLS) | self.template.switch["off"]
        return (self.template.probe(records, variables, add_generation_prompt=prompt) or "").partition(QUESTION)[2]

    def _calling(self, *arguments: Record, content: str | None = None, id: str = "") -> Record:
        given = zip(_NAMES, arguments, _IDS, strict=False)
        calls = [self.record(ToolCall(name, dumped(values), id or own)) for name, values, own in given]
        return {"role": "assistant", "content": content or self.blank, "tool_calls": calls}

    def _turn(self, *arguments: Record, content: str | None = None) -> str:
        return self._probe([ASKED, self._calling(*arguments, content=content)], False)

    @staticmethod
    def _result(id: str) -> Record:
        return {"role": "tool", "content": RESULT, "tool_call_id": id, "name": _NAMES[0]}

    def _answered(self, id: str, more: Record | None = None) -> str:
        turn = self._calling(_STRINGS, content=ANSWER, id=id) if self.shows_calls else ANSWERED
        return self._probe([ASKED, turn | (more or {}), self._result(id)], True)

    @cached_property
    def derived(self) -> Calling | None:
        """The format in which the template writes a past call."""
        plain, _, ending = self._probe([ASKED, ANSWERED], False).partition(ANSWER)
        text = self._turn(*[_STRINGS] * (3 if self.parallel else 1))
        shape, spans = self._shape(text)
        if not shape or not spans:
            return None
        framing, (head, *between, last) = derive(self.template), self._around(text, spans)
        first = head[len(common(head, plain.rstrip().removesuffix(framing.lead.rstrip()))) :]
        skipped = "|".join(
            map(re.escape, sorted({*framing.ends, *framing.ends.values(), *framing.leads}, key=len)[::-1])
        )
        firsts = [re.sub(rf"\A(\s*({skipped}))+", "", first)]
        if ANSWER in (after_text := self._turn(_STRINGS, content=ANSWER)) and (own := self._shape(after_text)[1]):
            firsts += self._around(after_text, own)[0].split(ANSWER)[1:2]
        if _TO in firsts[0]:
            firsts = [*_CHANNELS, *firsts]
        elif not firsts[0].strip():
            firsts, between = [*firsts, "<|python_tag|>"], between or ["; "]
        tail, usual = pieces(last), [] if framing.tail else pieces(ending)
        while tail and usual and tail[-1] == usual[-1]:
            del tail[-1], usual[-1]
        return replace(
            shape, firsts=tuple(dict.fromkeys(firsts)), nexts=tuple(dict.fromkeys(between)), last="".join(tail)
        )

    @staticmethod
    def _around(text: str, spans: list[tuple[int, int]]) -> list[str]:
        cuts = [0, *(at for span in spans for at in span), len(text)]
        return [_placed(text[start:end]) for start, end in zip(cuts[::2], cuts[1::2], strict=True)]

    def _shape(self, text: str) -> tuple[Calling | None, list[tuple[int, int]]]:
        """The syntax of the bodies in a rendered turn, and where they lie."""
        if bodies := list(_bodies(text)):
            (syntax, *_, value), spans = bodies[0], [body[1:3] for body in bodies]
            if syntax != "object":
                return Calling(syntax, ()), spans
            name, arguments = (next((key for key in value if value[key] == v), "") for v in (_NAMES[0], _STRINGS))
            return Calling(syntax, (), keys=(name, arguments if name else "")), spans
        numbers, tables = (self._tags(self._turn(dict.fromkeys(_STRINGS, v)), str(v)) for v in (4242, True))
        if not (string := self._tags(text, "VAL[AB]")) or not numbers:
            return None, []
        pairs = zip(pieces(numbers[0]), pieces((tables or numbers)[0]), strict=False)
        other = "".join(ours if ours == theirs else "{any}" for ours, theirs in pairs), numbers[1]
        whole = "".join(
            re.escape(f"{string[0]}{value}{string[1]}".replace("{key}", key)) for key, value in _STRINGS.items()
        )
        return Calling("tags", (), string=string, other=other), [found.span() for found in re.finditer(whole, text)]

    @staticmethod
    def _tags(text: str, value: str) -> tuple[str, str] | None:
        """What opens and closes the second of two arguments. Its end is what the first one's has in common with it."""
        parts = re.split(f"(?i:{value})", text[max(0, text.find("KEYA")) :])
        if len(parts) < 3:
            return None
        between, after = (re.sub("KEY[AB]", "{key}", part) for part in parts[1:3])
        close = common(between, after)
        return between[len(close) :], close

    @cached_property
    def calling(self) -> Calling:
        unwritten = (each for sign, each in _UNWRITTEN.items() if sign in self.template.source)
        return self.derived or next(unwritten, HERMES)

    def framing(self, plain: Framing, tools: list[Record]) -> Framing:
        """With the calls of these tools. In channels, a remark may come before them."""
        remark = [f"{_CHANNEL}<|message|>"] * (self.calling.firsts[0] in _CHANNELS)
        return replace(plain, leads=(*plain.leads, *remark), calling=replace(self.calling, tools=dumped(tools)))

    def written(self, calls: list[ToolCall]) -> str:
        """Calls as the model would write them, for a template that shows only a message's text."""
        calling, parts = self.calling, []
        for marker, call in zip([calling.firsts[0], *calling.nexts[:1] * len(calls)], calls, strict=False):
            listed = ", ".join(f"{key}={dumped(value)}" for key, value in (call.values or {}).items())
            whole = f'{{"name": {dumped(call.name)}, "arguments": {call.arguments or "{}"}}}'
            parts += [marker.replace("{name}", call.name), whole if calling.syntax == "object" else f"({listed})"]
        return "".join(parts) + calling.last

    def unshown(self, offered: bool, messages: Sequence[Message]) -> Iterator[str]:
        """What to say about the tools, calls and results that this template has no place for."""
        if offered and not self.variable:
            yield "This template does not show the tools, so the model knows of them only if a message describes them."
        turns = [message for message in messages if message.calls]
        if turns and not self.shows_calls:
            yield "This template has no place for tool calls, so earlier ones go in as the text of their replies."
        elif not self.shows_both and any(split(message.parts).answer.strip() for message in turns):
            yield "This template shows a reply's tool calls without the text that came with them."
        if not self.shows_results and any(message.role == "tool" for message in messages):
            yield "This template has no place for tool results, so they go in as the user's messages."


tooling = lru_cache(maxsize=4)(Tooling)
