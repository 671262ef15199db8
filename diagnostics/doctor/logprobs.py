"""The logprobs by which checks compare two replies."""

from tokenglass.engine import Reply


def first_token_logprobs(reply: Reply) -> list[tuple[str, float]]:
    """The text and logprob of each alternative for a reply's first token. Two alternatives may have one text."""
    if not reply.tokens:
        return []
    return [(alternative.text, alternative.logprob) for alternative in reply.tokens[0].top]
