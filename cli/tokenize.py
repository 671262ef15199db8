"""`tokenglass tokenize`."""

from typing import Annotated

import typer

from tokenglass.cli.options import Json
from tokenglass.cli.output import Status, print_json
from tokenglass.configs import InputError, one_line, read_text
from tokenglass.diagnostics.tokens import ids
from tokenglass.engine import Engine, Message
from tokenglass.engine.request import PROMPT_LIMIT


def command(
    text: Annotated[str | None, typer.Argument(help="The text. Without it, stdin is read exactly as it is.")] = None,
    model: Annotated[str | None, typer.Option("-m", "--model", help="A model; its vocabulary alone will do.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="A tokenizer.json. With -m, the two are compared.")] = None,
    special: Annotated[bool, typer.Option("--special", help="Read special-token text as those tokens.")] = False,
    bos: Annotated[bool, typer.Option("--bos", help="Add the BOS and EOS that the vocabulary asks for.")] = False,
    as_json: Json = False,
) -> None:
    if not (sources := [source for source in (model, tokenizer) if source]):
        raise InputError("give a vocabulary: -m MODEL, --tokenizer FILE, or both")
    text = read_text(None, PROMPT_LIMIT, newline="") if text is None else Message("user", text).content
    with Engine() as engine, Status() as status:
        result, *other = (engine.call(ids.tokenize, each, text, special, bos, listener=status) for each in sources)
    if other:
        result |= {"tokenizer_ids": other[0]["ids"], "disagreements": ids.disagreements(result, other[0])}
    if as_json:
        return print_json(result)
    print(f"{'id':>7}  {'piece':<24} bytes")
    for token, piece, data in zip(result["ids"], result["pieces"], result["bytes"], strict=True):
        print(f"{token:>7}  {one_line(piece):<24} {bytes.fromhex(data).hex(' ')}")
    print(f"{len(result['ids'])} tokens: {one_line(result['text'], 200)}")
    for each in result.get("disagreements", ()):
        print(f'At token {each["index"]}, "{one_line(each["text"], 60)}": model {each["model"]}, json {each["json"]}')
    if other and not result["disagreements"]:
        print("The model and tokenizer.json agree.")
