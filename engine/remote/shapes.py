"""The JSON that servers send. A field of the wrong shape counts as absent: a bad figure must not cost the reply."""

from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, OnErrorOmit
from pydantic_core import PydanticUseDefault

from tokenglass.engine.text.literals import dumped


def _joined(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    return "".join(part["text"] for part in content if isinstance(part, dict) and isinstance(part.get("text"), str))


Whole = Annotated[int, Field(strict=True, ge=0, lt=1 << 53)]
Finite = Annotated[float, Field(strict=True, gt=-1e300, lt=1e300, allow_inf_nan=False)]
Printable = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]
Content = Annotated[str, BeforeValidator(_joined)]  # it may hold halves of characters, as surrogates


class Shape(BaseModel):
    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _or_absent(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise PydanticUseDefault from None


class Scored(Shape):
    id: Whole | None = None
    token: Printable = ""
    bytes: list[Annotated[int, Field(ge=0, lt=256)]] = []
    logprob: Finite | None = None
    top_logprobs: list[OnErrorOmit["Scored"]] = []


class Logprobs(Shape):
    content: list[OnErrorOmit[Scored]] = []
    token_logprobs: list[Any] = []  # /completions has an older form, with a list per field
    top_logprobs: list[dict[str, Any] | None] = []

    def entries(self) -> list[Scored]:
        tops = [[Scored(token=token, logprob=p) for token, p in (top or {}).items()] for top in self.top_logprobs]
        older = zip(self.token_logprobs, tops + [[]] * len(self.token_logprobs), strict=False)
        return self.content + [Scored(logprob=logprob, top_logprobs=top) for logprob, top in older]


class Called(Shape):
    index: Whole | None = None
    id: Printable = ""
    name: Printable = Field(default="", validation_alias=AliasPath("function", "name"))
    arguments: Any = Field(default=None, validation_alias=AliasPath("function", "arguments"))

    @property
    def text(self) -> str:
        """Ollama's arguments are an object."""
        given = "" if self.arguments is None else self.arguments
        return given.encode(errors="replace").decode() if isinstance(given, str) else dumped(given)


class Delta(Shape):
    content: Content = ""
    refusal: Content = ""
    reasoning_content: Content = ""
    reasoning: Content = ""
    tool_calls: list[OnErrorOmit[Called]] = []


class Choice(Shape):
    index: Whole = 0
    delta: Delta = Delta()
    message: Delta = Delta()
    text: Content = ""
    logprobs: Logprobs = Logprobs()
    finish_reason: Printable = ""


class Usage(Shape):
    prompt_tokens: Whole | None = None
    completion_tokens: Whole | None = None
    cached: Whole | None = Field(default=None, validation_alias=AliasPath("prompt_tokens_details", "cached_tokens"))
    image: Whole | None = Field(default=None, validation_alias=AliasPath("prompt_tokens_details", "image_tokens"))


class Timings(Shape):
    prompt_n: Whole | None = None
    cache_n: Whole | None = None
    predicted_n: Whole | None = None
    prompt_ms: Finite | None = None
    predicted_ms: Finite = 0
    draft_n: Whole = 0
    draft_n_accepted: Whole = 0


class Chunk(Shape):
    choices: list[OnErrorOmit[Choice]] = []
    usage: Usage = Usage()
    timings: Timings | None = None


class Datum(Shape):
    """A model of /models, or a vector of /embeddings."""

    id: Annotated[Printable, BeforeValidator(lambda name: str(name or ""))] = ""
    owned_by: str = ""
    root: str = ""  # vLLM's model, as it was given
    aliases: list[str] = []
    size: Whole | None = Field(default=None, validation_alias=AliasPath("meta", "size"))
    context: Whole = Field(default=0, validation_alias=AliasChoices(AliasPath("meta", "n_ctx"), "max_model_len"))
    trained: Whole = Field(default=0, validation_alias=AliasPath("meta", "n_ctx_train"))
    index: Whole = 0
    embedding: list[Finite] = []


class Listing(Shape):
    data: list[OnErrorOmit[Datum]] = []
    usage: Usage = Usage()


class Props(Shape):
    context: Whole = Field(default=0, validation_alias=AliasPath("default_generation_settings", "n_ctx"))
    build_info: Printable = ""
    bos_token: Printable = ""
    eos_token: Printable = ""
    chat_template: str = ""
    model_path: str = ""
    sees: bool | None = Field(default=None, validation_alias=AliasPath("modalities", "vision"))


class Shown(Shape):
    """Ollama's /api/show."""

    modelfile: str = ""
    capabilities: list[str] = []
    architecture: Printable | None = Field(default=None, validation_alias=AliasPath("details", "family"))
    quantisation: Printable | None = Field(default=None, validation_alias=AliasPath("details", "quantization_level"))
