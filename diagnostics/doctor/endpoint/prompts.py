"""What the checks ask. Each task is one that a very small model can do."""

import random

from tokenglass.engine import Message

CAPITAL = "What is the capital of France?"
COLOURS = "List three colours, one per line."
COUNT = "Count from 1 to 20, separated by commas."
SEA = "Describe the sea."
APPLE = "Write the word apple ten times."
STORY = "Write the first sentence of a strange story."
SAMPLES = (  # characters of two, three and four bytes, at the start, in the middle and at the end
    "埼玉県 is Saitama and 東京 is Tokyo",
    "Crème brûlée for the 🦙 and a 🎉",
    "Say Привет or 안녕하세요 to Łukasz",
    "We read नमस्ते and “ελιά” on the wall",
)
SECRETS = ("walrus", "trumpet")

_PARTS = (
    "The farmer|A teacher|My friend|The doctor|Our driver|A child|The cook|Her brother",
    "found|painted|carried|sold|cleaned|moved|opened|watched",
    "a small|the old|a green|the heavy|a new|the long",
    "table|boat|window|basket|door|wagon|box|chair",
    "near the river.|in the morning.|after the rain.|at the market.|before the storm.|behind the house.",
)


def user(text: str) -> list[Message]:
    return [Message("user", text)]


def echo(text: str) -> list[Message]:
    """Small models refuse an order to copy, but follow a pattern."""
    return [Message(role, text) for role in ("user", "assistant", "user", "assistant", "user")]


def filler(words: int, variant: int = 0) -> list[str]:
    """Plain prose whose tokens per word are steady, so that a token count can be predicted."""
    choose, text = random.Random(variant).choice, list[str]()
    while len(text) < words:
        text += " ".join(choose(part.split("|")) for part in _PARTS).split()
    return text[:words]


def recall(words: int, variant: int = 0) -> str:
    """A word to remember, filler, and the question. The number keeps a prompt cache from shortening the prefill."""
    text = " ".join(filler(words, variant)).rstrip(".")
    return f"Note {words}. The secret word is {SECRETS[variant % 2]}.\n\n{text}.\n\nWhat is the secret word?"
