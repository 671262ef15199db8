"""What the checks ask a server. Each task is one that a very small model can do."""

import random

from tokenglass.engine import Message

CAPITAL = "What is the capital of France?"
COLOURS = "List three colours, one per line."
COUNT = "Count from 1 to 20, separated by commas."
SEA = "Describe the sea."
APPLE = "Write the word apple ten times."
STORY = "Write the first sentence of a strange story."

# Characters of two, three and four bytes: at the start, in the middle and at the end.
MULTILINGUAL = (
    "埼玉県 is Saitama and 東京 is Tokyo",
    "Crème brûlée for the 🦙 and a 🎉",
    "Say Привет or 안녕하세요 to Łukasz",
    "We read नमस्ते and “ελιά” on the wall",
)
SECRET_WORDS = ("walrus", "trumpet")

# A sentence of filler has one phrase from each of these, in this order.
_SUBJECTS = ("The farmer", "A teacher", "My friend", "The doctor", "Our driver", "A child", "The cook", "Her brother")
_VERBS = ("found", "painted", "carried", "sold", "cleaned", "moved", "opened", "watched")
_ADJECTIVES = ("a small", "the old", "a green", "the heavy", "a new", "the long")
_OBJECTS = ("table", "boat", "window", "basket", "door", "wagon", "box", "chair")
_ENDINGS = (
    "near the river.",
    "in the morning.",
    "after the rain.",
    "at the market.",
    "before the storm.",
    "behind the house.",
)


def user(text: str) -> list[Message]:
    """A chat of one message from the user."""
    return [Message("user", text)]


def echo(text: str) -> list[Message]:
    """A chat that leads the model to repeat a text. Small models refuse an order to copy, but follow a pattern."""
    return [Message(role, text) for role in ("user", "assistant", "user", "assistant", "user")]


def filler(word_count: int, *, variant: int = 0) -> list[str]:
    """Words of plain prose. Its tokens per word are steady, so a prompt's count of tokens can be predicted."""
    chooser = random.Random(variant)
    words: list[str] = []
    while len(words) < word_count:
        for phrases in (_SUBJECTS, _VERBS, _ADJECTIVES, _OBJECTS, _ENDINGS):
            words += chooser.choice(phrases).split()
    return words[:word_count]


def recall(word_count: int, *, variant: int = 0) -> str:
    """A prompt that gives a secret word, then this many words of filler, and then asks for the secret word.

    It begins with the count, which keeps a prompt cache from shortening the prefill.
    """
    secret = SECRET_WORDS[variant % len(SECRET_WORDS)]
    text = " ".join(filler(word_count, variant=variant)).rstrip(".")
    return f"Note {word_count}. The secret word is {secret}.\n\n{text}.\n\nWhat is the secret word?"
