"""Writing a safetensors checkpoint as a GGUF, or refusing to when the result would not be the same model."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from tokenglass.configs import InputError
from tokenglass.engine.models.checkpoint import PROJECTOR, Source, is_pickled, missing_files, read_config
from tokenglass.engine.models.convert import bert, idefics3, llama
from tokenglass.engine.models.convert.plan import ConversionPlan, Inexact, Metadata, Weight
from tokenglass.engine.models.convert.shards import DTYPES, StoredTensor, stored_tensors
from tokenglass.engine.models.convert.vocabulary import CheckpointTokenizer
from tokenglass.engine.models.gguf.formats import FILE_TYPE_NUMBERS
from tokenglass.engine.models.progress import ReportProgress


class _Family(NamedTuple):
    config_class: type[BaseModel]
    plan: Callable[[Path], ConversionPlan]


# By the model_type in config.json.
_FAMILIES = {
    "llama": _Family(llama.LlamaConfig, llama.plan),
    "bert": _Family(bert.BertConfig, bert.plan),
    "idefics3": _Family(idefics3.Idefics3Config, idefics3.plan),
}


class UnsupportedCheckpoint(InputError):
    """A checkpoint's configuration or tokenizer is of a kind that this converter does not write. llama.cpp's may."""

    reason = ""  # the cause alone, without the checkpoint's name and the advice

    @classmethod
    def of(cls, source: Source, reason: str) -> "UnsupportedCheckpoint":
        error = cls(_refusal(source, reason))
        error.reason = _on_one_line(reason)
        return error


class Prepared(NamedTuple):
    """All that can be worked out of a conversion without the weights."""

    plan: ConversionPlan
    tokenizer: CheckpointTokenizer
    metadata: Metadata  # the plan's and the tokenizer's


def check_config(source: Source) -> None:
    """Refuse whatever can be refused from config.json alone."""
    with _faults_as_unsupported(source):
        config = read_config(source.folder)
        model_type = config.get("model_type")
        if model_type not in _FAMILIES:
            raise Inexact(f"its architecture is {model_type!r}, not Llama, BERT or Idefics3")
        if config.get("quantization_config") or config.get("quantization"):
            raise Inexact("its weights are already quantised")
        _FAMILIES[model_type].config_class.model_validate(config)


def refuse_pickles(source: Source) -> None:
    """Refuse a checkpoint whose weights are known to be in torch's older format."""
    raise UnsupportedCheckpoint.of(source, "its weights are not safetensors")


def prepare(source: Source) -> Prepared:
    """Work out, or refuse, everything that does not need the weights."""
    check_config(source)
    with _faults_as_unsupported(source):
        if not (source.folder / "tokenizer.json").is_file():
            raise Inexact("it has no tokenizer.json")
        if is_pickled(source.folder):
            refuse_pickles(source)
        family = _FAMILIES[read_config(source.folder)["model_type"]]
        plan = family.plan(source.folder)
        tokenizer = CheckpointTokenizer(source.folder)
        metadata = plan.metadata | tokenizer.metadata(plan.architecture, plan.vocab_size)
        return Prepared(plan, tokenizer, metadata)


def convert(source: Source, quant: str, output: Path, progress: ReportProgress) -> None:
    """Write the GGUF at Q8_0, F16 or F32, or write the model's projector if `quant` is PROJECTOR."""
    prepared = prepare(source)
    try:
        if quant == PROJECTOR:
            with _faults_as_unsupported(source):
                plan = idefics3.projector_plan(source.folder)
            _write(source, plan, plan.metadata, "F16", output, progress)
        else:
            _write(source, prepared.plan, prepared.metadata, quant, output, progress)
            prepared.tokenizer.verify(output)
    except Inexact as error:
        raise InputError(_refusal(source, str(error))) from None


def _refusal(source: Source, reason: str) -> str:
    return f"cannot convert {source} exactly: {_on_one_line(reason)}; use a GGUF, or llama.cpp's convert_hf_to_gguf.py"


def _on_one_line(text: str) -> str:
    return " ".join(text.splitlines())


@contextmanager
def _faults_as_unsupported(source: Source) -> Iterator[None]:
    """Turn whatever goes wrong in reading a checkpoint's JSON files into `UnsupportedCheckpoint`."""
    try:
        yield
    except Inexact as error:
        raise UnsupportedCheckpoint.of(source, str(error)) from None
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(part for part in first["loc"] if isinstance(part, str))
        value = "missing" if first["type"] == "missing" else f"{first['input']!r:.60}"
        raise UnsupportedCheckpoint.of(source, f"{key} is {value}") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # the JSON files are untrusted
        raise UnsupportedCheckpoint.of(source, f"its JSON files have an unexpected layout ({error!r:.80})") from None


def _write(
    source: Source, plan: ConversionPlan, metadata: Metadata, quant: str, output: Path, progress: ReportProgress
) -> None:
    """Check the checkpoint's tensors against the plan, and write them with only one in memory at a time."""
    missing = missing_files(source.folder)
    if missing:
        raise Inexact(f"it has no {missing[0]}")
    stored = stored_tensors(source.folder)
    _check_tensors(plan, stored)

    general: Metadata = {
        "general.name": source.name,
        "general.file_type": FILE_TYPE_NUMBERS[quant],
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    types = {name: _tensor_type(weight, quant) for name, weight in plan.weights.items()}
    with closing(GGUFWriter(output, plan.architecture)) as writer:
        _write_header(writer, plan, metadata | general, types)
        for done, (name, weight) in enumerate(plan.weights.items(), start=1):
            writer.write_tensor_data(_tensor_data(weight, stored[weight.source], types[name]))
            progress(f"Converting {source.name} to {quant}", done, len(plan.weights))
        for values in plan.computed.values():
            writer.write_tensor_data(values)


def _check_tensors(plan: ConversionPlan, stored: dict[str, StoredTensor]) -> None:
    """Refuse a checkpoint unless it has just the tensors that the plan expects, in their shapes."""
    expected_shapes = {weight.source: weight.shape for weight in plan.weights.values()}
    for name in stored:
        if name not in expected_shapes and not re.fullmatch(plan.unused, name):
            raise Inexact(f"tensor {name!r} is unexpected")
    for name, shape in expected_shapes.items():
        if name not in stored:
            raise Inexact(f"tensor {name!r} is missing")
        tensor = stored[name]
        if tensor.dtype not in DTYPES:
            raise Inexact(f"tensor {name!r} is {tensor.dtype}, not BF16, F16 or F32")
        if tensor.shape != shape:
            raise Inexact(f"tensor {name!r} has shape {tensor.shape} where config.json implies {shape}")


def _tensor_type(weight: Weight, quant: str) -> GGMLQuantizationType:
    """The type that a tensor is written in. Vectors stay F32, and rows that are not whole blocks become F16."""
    if weight.full_precision or len(weight.shape) == 1:
        return GGMLQuantizationType.F32
    wanted = GGMLQuantizationType[quant]
    block_weights, _ = gguf.GGML_QUANT_SIZES[wanted]
    row_length = weight.shape[-1]
    return wanted if row_length % block_weights == 0 else GGMLQuantizationType.F16


def _write_header(
    writer: GGUFWriter, plan: ConversionPlan, metadata: Metadata, types: dict[str, GGMLQuantizationType]
) -> None:
    """Write the metadata and the table of tensors."""
    for key, value in metadata.items():
        # gguf would make a plain integer signed, and llama.cpp wants these unsigned.
        value_type = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key, value, value_type)
    for name, weight in plan.weights.items():
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, types[name]))
        writer.add_tensor_info(name, weight.shape, np.dtype(np.float32), nbytes, raw_dtype=types[name])
    for name, values in plan.computed.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()


def _tensor_data(weight: Weight, stored: StoredTensor, tensor_type: GGMLQuantizationType) -> NDArray[Any]:
    """A tensor's values, checked, transformed and quantised."""
    values = stored.load()
    float_type = np.float32 if tensor_type == GGMLQuantizationType.F32 else np.float16
    limit = np.finfo(float_type).max
    if not -limit <= values.min() <= values.max() <= limit:  # NaN fails every comparison
        raise Inexact(f"tensor {weight.source!r} holds NaN, infinity or a value too large for {tensor_type.name}")
    if weight.transform:
        values = weight.transform(values)
    return gguf.quantize(values, tensor_type)
