"""Writing a safetensors checkpoint as a GGUF, or refusing to when the result would not be the same model."""

import math
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from tokenglass.configs import InputError
from tokenglass.engine.models.checkpoint import PROJECTOR, Source, is_pickled, missing_files, read_json
from tokenglass.engine.models.convert import bert, idefics3, llama
from tokenglass.engine.models.convert.plan import Inexact, Metadata, Plan, Weight
from tokenglass.engine.models.convert.shards import DTYPES, Stored, stored_tensors
from tokenglass.engine.models.convert.vocabulary import Vocabulary
from tokenglass.engine.models.gguf.formats import FILE_TYPES
from tokenglass.engine.models.progress import Progress

PLANNERS = {"llama": llama.plan, "bert": bert.plan, "idefics3": idefics3.plan}
_CONFIGS: dict[str, type[BaseModel]] = {"llama": llama.Config, "bert": bert.Config, "idefics3": idefics3.Config}


class NotOurs(InputError):
    """Its configuration or tokenizer is of a kind that this converter does not write. llama.cpp's may."""

    @property
    def reason(self) -> str:
        return str(self).partition(" exactly: ")[2].rpartition("; ")[0]


def check_config(source: Source) -> None:
    """Refuse whatever can be refused from config.json alone."""
    with _refusing(source):
        config = read_json(source.folder / "config.json")
        if (kind := config.get("model_type")) not in PLANNERS:
            raise Inexact(f"its architecture is {kind!r}, not Llama, BERT or Idefics3")
        if config.get("quantization_config") or config.get("quantization"):
            raise Inexact("its weights are already quantised")
        _CONFIGS[kind].model_validate(config)


def refuse_pickles(source: Source) -> None:
    raise _refusal(source, "its weights are not safetensors", NotOurs)


def prepare(source: Source) -> tuple[Plan, Vocabulary, Metadata]:
    """Everything that can be worked out, or refused, without the weights."""
    check_config(source)
    with _refusing(source):
        if not (source.folder / "tokenizer.json").is_file():
            raise Inexact("it has no tokenizer.json")
        if is_pickled(source.folder):
            refuse_pickles(source)
        plan = PLANNERS[read_json(source.folder / "config.json")["model_type"]](source.folder)
        vocabulary = Vocabulary(source.folder)
        return plan, vocabulary, plan.metadata | vocabulary.metadata(plan.architecture, plan.vocab_size)


def convert(source: Source, quant: str, output: Path, progress: Progress) -> None:
    plan, vocabulary, metadata = prepare(source)
    if quant == PROJECTOR:
        with _refusing(source):
            plan = idefics3.projector(source.folder)
        metadata, quant = plan.metadata, "F16"
    metadata |= {
        "general.name": source.name,
        "general.file_type": next(number for number, name in FILE_TYPES.items() if name == quant),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    try:
        if missing := missing_files(source.folder):
            raise Inexact(f"it has no {missing[0]}")
        stored = stored_tensors(source.folder)
        _check_tensors(plan, stored)
        types = {name: _type(weight, quant) for name, weight in plan.weights.items()}
        with closing(gguf.GGUFWriter(output, plan.architecture)) as writer:
            _write_header(writer, plan, metadata, types)
            for done, (name, weight) in enumerate(plan.weights.items(), 1):
                writer.write_tensor_data(_encode(weight, stored[weight.source], types[name]))
                progress(f"Converting {source.name} to {quant}", done, len(types))
            for values in plan.computed.values():
                writer.write_tensor_data(values)
        if plan.vocab_size:
            vocabulary.verify(output)
    except Inexact as error:
        raise _refusal(source, str(error)) from None


def _refusal(source: Source, reason: str, kind: type[InputError] = InputError) -> InputError:
    reason = " ".join(reason.splitlines())
    return kind(f"cannot convert {source} exactly: {reason}; use a GGUF, or llama.cpp's convert_hf_to_gguf.py")


@contextmanager
def _refusing(source: Source) -> Iterator[None]:
    try:
        yield
    except Inexact as error:
        raise _refusal(source, str(error), NotOurs) from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        found = "missing" if first["type"] == "missing" else f"{first['input']!r:.60}"
        raise _refusal(source, f"{key} is {found}", NotOurs) from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # the JSON files are untrusted
        raise _refusal(source, f"its JSON files have an unexpected layout ({error!r:.80})", NotOurs) from None


def _check_tensors(plan: Plan, stored: dict[str, Stored]) -> None:
    wanted = {weight.source: weight.shape for weight in plan.weights.values()}
    for name in stored:
        if name not in wanted and not re.fullmatch(plan.unused, name):
            raise Inexact(f"tensor {name!r} is unexpected")
    for name, shape in wanted.items():
        if name not in stored:
            raise Inexact(f"tensor {name!r} is missing")
        if stored[name].dtype not in DTYPES:
            raise Inexact(f"tensor {name!r} is {stored[name].dtype}, not BF16, F16 or F32")
        if stored[name].shape != shape:
            raise Inexact(f"tensor {name!r} has shape {stored[name].shape} where config.json implies {shape}")


def _type(weight: Weight, quant: str) -> Type:
    if weight.full_precision or len(weight.shape) == 1:
        return Type.F32
    whole_blocks = weight.shape[-1] % gguf.GGML_QUANT_SIZES[Type[quant]][0] == 0
    return Type[quant] if whole_blocks else Type.F16


def _write_header(writer: gguf.GGUFWriter, plan: Plan, metadata: Metadata, types: dict[str, Type]) -> None:
    for key, value in metadata.items():
        # gguf would make a plain integer signed, and llama.cpp wants these unsigned.
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, weight in plan.weights.items():
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, types[name]))
        writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), nbytes, types[name])
    for name, values in plan.computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _encode(weight: Weight, stored: Stored, kind: Type) -> NDArray[Any]:
    values = stored.load()
    limit = np.finfo(np.float32 if kind == Type.F32 else np.float16).max
    if not -limit <= values.min() <= values.max() <= limit:
        raise Inexact(f"tensor {weight.source!r} holds NaN, infinity or a value too large for {kind.name}")
    return gguf.quantize(weight.transform(values) if weight.transform else values, kind)
