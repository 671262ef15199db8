"""What is asked of a model."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokenglass.configs.errors import InputError
from tokenglass.configs.files import MIB, read_text
from tokenglass.configs.schema import Settings

PROMPT_LIMIT = 4 * MIB  # per message: about a million tokens
ROLES = ("system", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    role: str
    content: str

    def __post_init__(self) -> None:
        if self.role not in ROLES:
            raise InputError(f"a message's role is one of {', '.join(ROLES)}, not {self.role!r:.40}")
        try:
            size = len(self.content.encode())
        except UnicodeEncodeError:
            raise InputError("the message is not valid UTF-8 text") from None
        if size > PROMPT_LIMIT:
            raise InputError(f"the message has {size:,} bytes, over the limit of {PROMPT_LIMIT // MIB} MiB")


@dataclass
class Request:
    messages: list[Message]
    settings: Settings
    prefix: str = ""  # continue a reply that starts with this text...
    prefix_ids: list[int] = field(default_factory=list)  # ...or with exactly these tokens, which take precedence
    prompt_ids: list[int] | None = None  # the whole prompt as tokens, instead of messages

    def with_system(self) -> list[Message]:
        """The messages, led by the system setting if there is one."""
        if not self.settings.system:
            return self.messages
        rest = self.messages[1:] if self.messages and self.messages[0].role == "system" else self.messages
        return [Message("system", self.settings.system), *rest]


def read_messages(path: Path, note: Callable[[str], object] = lambda _: None) -> list[Message]:
    """An OpenAI-style messages file: a JSON list of {role, content}, or an object with such a list as `messages`."""
    try:
        items = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}); it must hold one list of messages") from None
    if isinstance(items, dict):
        if "messages" in items and (others := [key for key in items if key != "messages"]):
            note(f"note: only the messages in {path} are used, not its {', '.join(others)}; flags set those")
        items = items.get("messages")
    if not isinstance(items, list) or not items:
        raise InputError(f"{path} must hold a list of messages, each with a role and content")
    messages = []
    for number, item in enumerate(items, 1):
        try:
            content = item["content"]
            text = content if isinstance(content, str) else "".join(part["text"] for part in content)
            messages.append(Message("system" if item["role"] == "developer" else item["role"], text))
        except (KeyError, TypeError):
            raise InputError(f"{path}: message {number} needs a role and text content") from None
        except InputError as error:
            raise InputError(f"{path}: message {number}: {error}") from None
    return messages
