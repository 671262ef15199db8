"""Reading tensors out of the running graph, and rows out of the model file to compare them with."""

import ctypes
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenglass.engine.native.lib import INT, POINTER, SIZE, TEXT, ggml, llama, type_id

Floats = NDArray[np.float32]
Reader = Callable[[str, Floats], None]


@lru_cache(maxsize=64)
def floats_at(address: int, count: int) -> Floats:
    """A view of memory that llama.cpp owns."""
    memory: Any = (ctypes.c_float * count).from_address(address)
    return np.frombuffer(memory, np.float32)


class _Node(ctypes.Structure):
    """The first fields of ggml_tensor."""

    _fields_ = [
        ("type", INT),
        ("buffer", POINTER),
        ("ne", ctypes.c_int64 * 4),
        ("nb", SIZE * 4),
        ("op", INT),
        ("parameters", INT * 16),
        ("flags", INT),
        ("source", POINTER),
    ]


class _Traits(ctypes.Structure):
    """The first fields of ggml_type_traits."""

    _fields_ = [
        ("name", TEXT),
        ("block", ctypes.c_int64),
        ("interleave", ctypes.c_int64),
        ("size", SIZE),
        ("quantised", ctypes.c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, POINTER, POINTER, ctypes.c_int64)),
    ]


class Tap:
    """A cb_eval callback. Each subscriber gets the name and rows of the nodes that it asked for, once computed."""

    def __init__(self) -> None:
        self.readers: dict[bytes, list[Reader]] = {}
        self.paused = False
        self.error: Exception | None = None  # a reader's: ctypes would only print it
        name_of = ctypes.PYFUNCTYPE(TEXT, POINTER)(("ggml_get_name", llama._lib))  # keeps the GIL: runs for every node
        self._takers: dict[bytes, bytes] | None = None  # for each input, the first node that takes it

        def give(name: bytes, node: int) -> None:
            try:
                if (values := _values(node)) is not None:
                    for read in self.readers.get(name, ()):
                        read(name.decode(), values)
            except Exception as error:
                self.error = error

        def on_node(node: int, asking: bool, _: Any) -> bool:
            if not asking:
                give(name_of(node), node)
                return True
            if self._takers is not None and (source := _Node.from_address(node).source):
                name = name_of(source).split(b"#")[:2][-1]  # a device's copy is named DEVICE#NAME#N
                wanted = name in self.readers and not _Node.from_address(source).op and not self.paused
                if wanted and self._takers.setdefault(name, name_of(node)) == name_of(node):
                    give(name, source)
            return not self.paused and name_of(node) in self.readers

        self.callback = llama.ggml_backend_sched_eval_callback(on_node)

    @contextmanager
    def reading_inputs(self) -> Iterator[None]:
        """Embeddings that are submitted are no node of the graph. They are read when the first node takes them."""
        self._takers = {}
        try:
            yield
        finally:
            self._takers = None

    def subscribe(self, names: Iterable[str], read: Reader) -> None:
        for name in names:
            self.readers.setdefault(name.encode(), []).append(read)


def _values(node: int) -> Floats | None:
    head = _Node.from_address(node)
    if head.type != llama.GGML_TYPE_F32 or not ggml("ggml_is_contiguous", ctypes.c_bool, POINTER)(node):
        return None
    width, *others = head.ne
    values = np.empty((others[0] * others[1] * others[2], width), np.float32)
    if values.size:
        ggml("ggml_backend_tensor_get", None, POINTER, POINTER, SIZE, SIZE)(node, values.ctypes.data, 0, values.nbytes)
    return values


class Table:
    """A tensor in the model file, read as rows of floats by ggml's own dequantisers."""

    def __init__(self, path: Path, offset: int, nbytes: int, shape: tuple[int, ...], kind: str) -> None:
        self.width = shape[0]
        self.count = int(np.prod(shape[1:]))
        self._stride = nbytes // max(1, self.count)
        self._path, self._offset = path, offset
        self._file = path.open("rb", 0)  # a second mapping would count the table twice in the worker's memory
        weakref.finalize(self, self._file.close)
        number = type_id(kind)
        traits = None if number is None else _Traits.from_address(ggml("ggml_get_type_traits", POINTER, INT)(number))
        self._type, self._scaled = number, kind.startswith(("Q", "IQ"))  # finite scales make finite weights
        self._to_float = traits.to_float if traits else None
        self.readable = bool(self._stride) and (kind == "F32" or bool(self._to_float))

    def rows(self, indices: Sequence[int]) -> Floats:
        data = []
        for index in indices:
            self._file.seek(self._offset + index * self._stride)
            data.append(self._file.read(self._stride))
        return self._floats(b"".join(data))

    def _stored(self, size: int) -> Iterator[bytes]:
        step = max(1, size // self.width)
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for row in range(0, self.count, step):
                yield file.read(min(step, self.count - row) * self._stride)

    def blocks(self, size: int) -> Iterator[Floats]:
        """The whole tensor, about `size` weights at a time."""
        return map(self._floats, self._stored(size))

    def sound(self) -> bool:
        """Whether ggml finds every block's scales finite, which is far quicker than dequantising. False if unknown."""
        valid = ggml("ggml_validate_row_data", ctypes.c_bool, INT, POINTER, SIZE)
        return self._scaled and all(valid(self._type, data, len(data)) for data in self._stored(1 << 20))

    def rounded(self, values: Floats) -> Floats:
        """What llama.cpp's quantiser makes of these rows in this tensor's type."""
        values, data = np.ascontiguousarray(values), ctypes.create_string_buffer(len(values) * self._stride)
        if not self._to_float:
            return values
        needs = ggml("ggml_quantize_requires_imatrix", ctypes.c_bool, INT)(self._type)
        importance, long = np.ones(self.width, np.float32), ctypes.c_int64
        quantise = ggml("ggml_quantize_chunk", SIZE, INT, POINTER, POINTER, long, long, long, POINTER)
        quantise(
            self._type, values.ctypes.data, data, 0, len(values), self.width, importance.ctypes.data if needs else None
        )
        return self._floats(data.raw)

    def _floats(self, data: bytes) -> Floats:
        if not self._to_float:
            return np.frombuffer(data, np.float32).reshape(-1, self.width)
        count = len(data) // self._stride
        values = bytearray(4 * count * self.width)
        self._to_float(data, ctypes.byref(ctypes.c_char.from_buffer(values)), count * self.width)
        return np.ndarray((count, self.width), np.float32, values)
