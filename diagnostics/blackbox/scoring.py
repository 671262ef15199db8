"""The worker's job of following another runtime's reply under a local model."""

from typing import Any

import numpy as np

from tokenglass.engine.host import Host
from tokenglass.engine.request import Request


def follow(host: Host, request: Request, text: str, ended: bool, limit: float) -> dict[str, Any]:
    """Spell `text` with tokens within `limit` nats of the likeliest, until none fits.

    The server's tokens are unknown and need not be the tokenizer's, so any plausible spelling counts.
    """
    chat = host.chat(request.settings)
    context, vocab = chat.context, chat.context.model.vocab
    ids = chat.prompter.fit(request.messages, request.settings, context.size).ids
    context.reset()
    for at in range(0, len(ids), context.batch):
        host.progress("Scoring under the reference", at, len(ids))
        context.decode(ids[at : at + context.batch])
    data, done, gaps = text.encode(), 0, list[float]()

    def fits(token: int) -> bool:
        piece = vocab.bytes_of(token)
        if vocab.ends_turn(token):
            return not data[done:].strip()
        if not done and piece.strip():  # servers trim the start of a reply
            piece = piece if data[:1].isspace() else piece.lstrip()
        return bool(piece) and (data.startswith(piece, done) or (done < len(data) and piece.startswith(data[done:])))

    while (done < len(data) or ended) and len(context.tokens) < context.size:
        host.progress("Scoring under the reference", len(ids), len(ids))
        logits = context.logits()
        behind = logits.max() - logits
        fitting = [token for token in map(int, np.flatnonzero(behind <= limit)) if fits(token)]
        if not fitting and not done and not gaps and vocab.bytes_of(best := int(logits.argmax())).isspace():
            gaps.append(0.0)
            context.decode([best])
            continue
        if not fitting and not data[done:].strip() and data[done:]:
            done = len(data)
            continue
        choices = fitting or [token for token in range(vocab.size) if fits(token)]
        token = max(choices, key=lambda each: (len(vocab.bytes_of(each)), -behind[each]), default=None)
        if token is None or not fitting:
            found = {
                "index": len(gaps),
                "offset": len(data[:done].decode(errors="ignore")),
                "token": (data[done : done + 4] if token is None else vocab.bytes_of(token)).decode(errors="replace"),
                "expected": vocab.bytes_of(int(logits.argmax())).decode(errors="replace"),
                "nats_behind": None if token is None else round(float(behind[token]), 2),
            }
            return {"prompt_tokens": len(ids), "gaps": gaps, "implausible": found}
        gaps.append(float(min(behind[fitting])))
        if vocab.ends_turn(token):
            break
        piece = vocab.bytes_of(token)
        done += len(piece if data.startswith(piece, done) or done else piece.lstrip())
        context.decode([token])
    return {"prompt_tokens": len(ids), "gaps": gaps, "implausible": None}
