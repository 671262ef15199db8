"""One message of a chat."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenglass.configs import MIB, InputError
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.parser import Part, Text, parse, spell

PROMPT_LIMIT = 4 * MIB  # per message: about a million tokens
ROLES = ("system", "user", "assistant", "tool")


def parts_in(role: str, content: str) -> tuple[Part, ...]:
    """The parts of a message that is given as one text. Only a reply is searched for reasoning."""
    if not content:
        return ()
    if role == "assistant":
        return parse(content)
    return (Text(content),)


def calls_in(parts: Sequence[Part]) -> list[ToolCall]:
    """The tool calls among these parts, without one that was cut off before its name."""
    return [part for part in parts if isinstance(part, ToolCall) and (part.name or part.closed)]


@dataclass(frozen=True, init=False, eq=False)
class Message:
    """A message, made from a text or from parts. Either way it has both: `content` is the parts as one text.

    The parts are kept only if parsing the content would not give them back, and they are not a dataclass field. So a
    message equals one that was made the other way, and `dataclasses.replace` gives it a new content.
    """

    role: str
    content: str

    def __init__(self, role: str, content: str | Sequence[Part]) -> None:
        attributes = vars(self)  # a frozen dataclass refuses assignment
        attributes["role"] = role
        if isinstance(content, str):
            attributes["content"] = content
        else:
            attributes["content"] = spell(content)
            if tuple(content) != parts_in(role, self.content):
                attributes["_parts"] = tuple(content)
        self._validate()

    def _validate(self) -> None:
        """Raise InputError for a message that cannot be sent."""
        if self.role not in ROLES:
            raise InputError(f"a message's role is one of {', '.join(ROLES)}, not {self.role!r:.40}")
        if self.images and self.role not in ("user", "system"):
            raise InputError(f"an image goes in a user's message, not the {self.role}'s")
        try:
            size = len(self.content.encode())
        except UnicodeEncodeError:
            raise InputError("the message is not valid UTF-8 text") from None
        if size > PROMPT_LIMIT:
            raise InputError(f"the message has {size:,} bytes, over the limit of {PROMPT_LIMIT // MIB} MiB")

    @property
    def _kept_parts(self) -> tuple[Part, ...]:
        """Empty if the content gives the parts back, which it never does for a call or an image."""
        parts: tuple[Part, ...] = vars(self).get("_parts", ())
        return parts

    @property
    def parts(self) -> tuple[Part, ...]:
        return self._kept_parts or parts_in(self.role, self.content)

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self._kept_parts)

    @property
    def images(self) -> list[Image]:
        return [part for part in self._kept_parts if isinstance(part, Image)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.role, self.content))
