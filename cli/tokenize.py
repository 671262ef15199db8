"""`tokenglass tokenize`."""

from typing import Annotated, Any

import typer

from tokenglass.cli.options import Json
from tokenglass.cli.output import Status, print_json
from tokenglass.configs import InputError, one_line, read_text
from tokenglass.diagnostics.tokens import ids
from tokenglass.engine import Engine, Message
from tokenglass.engine.text.message import PROMPT_LIMIT


def command(
    text: Annotated[str | None, typer.Argument(help="The text. Without it, stdin is read exactly as it is.")] = None,
    model: Annotated[str | None, typer.Option("-m", "--model", help="A model; its vocabulary alone will do.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer.json. With -m, the two are compared.")] = None,
    special: Annotated[bool, typer.Option("--special", help="Read special-token text as those tokens.")] = False,
    bos: Annotated[bool, typer.Option("--bos", help="Add the BOS and EOS that the vocabulary asks for.")] = False,
    as_json: Json = False,
) -> None:
    vocabularies = [source for source in (model, tokenizer) if source]
    if not vocabularies:
        raise InputError("give a vocabulary: -m MODEL, --tokenizer FILE, or both")
    text = read_text(None, PROMPT_LIMIT, newline="") if text is None else Message("user", text).content
    with Engine() as engine, Status() as status:
        result = engine.call(ids.tokenize, vocabularies[0], text, special, bos, listener=status)
        if model and tokenizer:
            from_json = engine.call(ids.tokenize, tokenizer, text, special, bos, listener=status)
            result |= {"tokenizer_ids": from_json["ids"], "disagreements": ids.disagreements(result, from_json)}
    if as_json:
        print_json(result)
        return
    _print_tokens(result)
    if model and tokenizer:
        _print_disagreements(result["disagreements"])


def _print_tokens(result: dict[str, Any]) -> None:
    print(f"{'id':>7}  {'piece':<24} bytes")
    for token, piece, hex_bytes in zip(result["ids"], result["pieces"], result["bytes"], strict=True):
        print(f"{token:>7}  {one_line(piece):<24} {bytes.fromhex(hex_bytes).hex(' ')}")
    print(f"{len(result['ids'])} tokens: {one_line(result['text'], 200)}")


def _print_disagreements(disagreements: list[dict[str, Any]]) -> None:
    if not disagreements:
        print("The model and tokenizer.json agree.")
    for place in disagreements:
        text = one_line(place["text"], 60)
        print(f'At token {place["index"]}, "{text}": model {place["model"]}, json {place["json"]}')
