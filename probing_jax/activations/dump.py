"""Reading a dump: a folder with `activations.npy`, float32 [layers, examples, width], and `dump.json` about it."""

import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float32
from numpy.typing import DTypeLike

from probing_jax.activations.extraction import resolve_layers, template_warnings
from probing_jax.activations.revisions import IDENTITY, model_differences
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath
from probing_jax.support.manifests import differences, refuse_newer

FORMAT_VERSION = 1
ARRAY_FILE = "activations.npy"
METADATA_FILE = "dump.json"
DTYPE = np.dtype("<f4")  # holds every bfloat16 exactly
_PROMPT_SETTINGS = ("template", "chat", "chat_options", "skip_first", "skip_special")


class DamagedDumpError(InputError):
    """A dump that extracting again would mend."""


@dataclass(frozen=True)
class Metadata:
    """What a dump holds and how it was made. A field with a default can be added without a new format version."""

    key: str  # hash of the model, the texts and the settings
    model: str
    revision: str  # a hub model's commit, or the hash of a folder's files
    site: str
    pooling: str
    layers: Sequence[int]  # those in the file
    depth: int  # of the model
    examples: int
    width: int
    dtype: str  # what the model computed in
    settings: dict[str, Any]
    max_length: int  # the limit in force: tokens, or bytes for an embedding API
    pooled_token: str | None = None  # in the first text, with last or first pooling
    truncated: int = 0
    untrimmed: int = 0  # texts whose pooled last token is their trailing white space
    method: str = ""  # packed, sorted, single or api
    weights: str | None = None  # hash of a sample of them, the same for a named model and for that model loaded
    origin: str | None = None  # of a loaded model: the folder or hub commit that has its weights, or "" if unknown
    notes: Sequence[str] = ()  # warnings that only the model could give

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.layers), self.examples, self.width

    @property
    def reading(self) -> dict[str, Any]:
        """What a vector means: a probe that was fitted under one reading gives wrong scores under another."""
        prompt = {name: self.settings.get(name) for name in _PROMPT_SETTINGS}
        return {name: getattr(self, name) for name in (*IDENTITY, "site", "pooling")} | prompt

    def differences_from(self, reading: Mapping[str, Any]) -> list[str]:
        """How this reading differs from an earlier one, in phrases."""
        ignored = dict.fromkeys(IDENTITY)
        return model_differences(reading, self.reading) + differences({**reading, **ignored}, self.reading | ignored)

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode()

    @classmethod
    def read(cls, folder: Path) -> "Metadata":
        try:
            fields = json.loads((folder / METADATA_FILE).read_bytes())
            refuse_newer(folder / METADATA_FILE, fields.pop("format_version"), FORMAT_VERSION)
            return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedDumpError(f"The dump in {folder} has no readable {METADATA_FILE} ({error}).") from None


class Dump(np.lib.mixins.NDArrayOperatorsMixin):
    """Activations on disk, array-like float32 [layers, examples, width].

    Indexing copies what it selects and keeps nothing mapped, so going through a dump costs one layer of memory.
    `dump[i]` is block `dump.layers[i]`; `np.asarray(dump)` reads everything.

    >>> import extract
    >>> x = extract.activations("HuggingFaceTB/SmolLM2-135M-Instruct", ["Good work.", "Bad work."], layers=[0, 2])
    >>> x.layers, len(x[0]), x.metadata.pooling, x.select([2]).layers
    ((0, 2), 2, 'last', (2,))
    """

    ndim = 3
    dtype = np.dtype(np.float32)
    owner: object = None  # keeps a temporary dump's file for as long as the dump lives

    def __init__(self, path: StrPath, layers: Sequence[int] | None = None) -> None:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"A Dump is opened from its folder, not a {type(path).__name__}. See extract.activations.")
        self.path = Path(path).absolute()
        self.metadata = Metadata.read(self.path)
        held = self.metadata.layers
        self.layers = tuple(held) if layers is None else resolve_layers(layers, self.metadata.depth)
        if missing := sorted(set(self.layers) - set(held)):
            raise InputError(f"Layers {missing} are not in {self.path}, which holds {list(held)}. Extract them first.")
        self.shape = (len(self.layers), *self.metadata.shape[1:])
        start = array_start(self.path / ARRAY_FILE, self.metadata.shape)
        layer_bytes = math.prod(self.shape[1:]) * DTYPE.itemsize
        self._offsets = np.array([start + held.index(layer) * layer_bytes for layer in self.layers])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * DTYPE.itemsize

    @property
    def warnings(self) -> list[str]:
        """What the user should know about these activations, in sentences."""
        about = self.metadata
        found = [*about.notes, *template_warnings(about.settings.get("template", ""))]
        if about.truncated:
            limit = "bytes, the API's limit" if about.method == "api" else "tokens (max_length, or the model's limit)"
            found.append(f"{about.truncated} of {about.examples} texts were truncated to {about.max_length} {limit}.")
        if about.untrimmed:
            found.append(
                f"{about.untrimmed} of {about.examples} texts end in whitespace, which can be the pooled last "
                "token. Trim them with trim=True (--trim)."
            )
        return found

    def select(self, layers: Sequence[int]) -> "Dump":
        """The same dump with only these block numbers. Reads nothing."""
        view = Dump(self.path, layers)
        view.owner = self.owner
        return view

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Float32[np.ndarray, "examples width"]]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: Any) -> Float32[np.ndarray, "..."]:
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        # NumPy puts the last axis first in x[0, :, [1, 2]], which reading one layer would not.
        reorders = len(rest) > 1 and np.ndim(rest[-1]) > 0
        if isinstance(first, int | np.integer) and not reorders:
            return self._read(self._offsets[first], tuple(rest))
        if isinstance(first, slice) or (not rest and np.ndim(first) == 1):
            offsets = self._offsets[first]
            shape = np.broadcast_to(np.float32(0), self.shape[1:])[tuple(rest)].shape
            out = np.empty((len(offsets), *shape), self.dtype)
            for i, offset in enumerate(offsets):
                out[i] = self._read(offset, tuple(rest))
            return out
        return self[:][index]

    def __array__(
        self, dtype: DTypeLike | None = None, copy: bool | None = None
    ) -> Float32[np.ndarray, "layers examples width"]:
        return np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(target, Dump) for target in kwargs.get("out", ())):
            raise TypeError("A dump is read-only. Work on np.asarray(dump).")
        return getattr(ufunc, method)(*(x[:] if isinstance(x, Dump) else x for x in inputs), **kwargs)

    def __repr__(self) -> str:
        about = self.metadata
        return f"Dump({about.model!r}, site={about.site!r}, pooling={about.pooling!r}, shape={self.shape})"

    def _read(self, offset: int, index: tuple[Any, ...]) -> np.ndarray:
        file, shape = self.path / ARRAY_FILE, self.shape[1:]
        try:
            if not index:
                return np.fromfile(file, DTYPE, math.prod(shape), offset=offset).reshape(shape)
            layer = np.memmap(file, DTYPE, "r", offset, shape)
        except (OSError, ValueError):
            raise DamagedDumpError(f"{file} was removed or truncated while in use. Extract it again.") from None
        return np.array(layer[index])[()]


def array_start(file: Path, shape: tuple[int, ...]) -> int:
    """Where the numbers start in an .npy file, once it is known to hold all of them."""
    try:
        with file.open("rb") as stream:
            np.lib.format.read_magic(stream)
            header = np.lib.format.read_array_header_1_0(stream)
            start = stream.tell()
        size = file.stat().st_size
    except (OSError, ValueError) as error:
        raise DamagedDumpError(f"The dump {file} is unfinished, truncated or unreadable ({error}).") from None
    expected = start + math.prod(shape) * DTYPE.itemsize
    if header != (shape, False, DTYPE) or size != expected:
        raise DamagedDumpError(
            f"The dump {file} is truncated or damaged: it has {size:,} bytes, and float32 {shape} takes {expected:,}."
        )
    return start
