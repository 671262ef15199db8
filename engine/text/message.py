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
    return parse(content) if role == "assistant" or not content else (Text(content),)


def calls_in(parts: Sequence[Part]) -> list[ToolCall]:
    """Without one that was cut off before its name."""
    return [part for part in parts if isinstance(part, ToolCall) and (part.name or part.closed)]


@dataclass(frozen=True, init=False, eq=False)
class Message:
    """Made from a text or from parts. Either way it has both: `content` is the parts as one text."""

    role: str
    content: str

    def __init__(self, role: str, content: str | Sequence[Part]) -> None:
        vars(self).update(role=role, content=content if isinstance(content, str) else spell(content))
        if not isinstance(content, str) and tuple(content) != self.parts:
            vars(self)["_parts"] = tuple(content)
        if role not in ROLES:
            raise InputError(f"a message's role is one of {', '.join(ROLES)}, not {role!r:.40}")
        if self.images and role not in ("user", "system"):
            raise InputError(f"an image goes in a user's message, not the {role}'s")
        try:
            size = len(self.content.encode())
        except UnicodeEncodeError:
            raise InputError("the message is not valid UTF-8 text") from None
        if size > PROMPT_LIMIT:
            raise InputError(f"the message has {size:,} bytes, over the limit of {PROMPT_LIMIT // MIB} MiB")

    @property
    def parts(self) -> tuple[Part, ...]:
        return vars(self).get("_parts") or parts_in(self.role, self.content)

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(vars(self).get("_parts", ()))

    @property
    def images(self) -> list[Image]:
        return [part for part in vars(self).get("_parts", ()) if isinstance(part, Image)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Message) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.role, self.content))
