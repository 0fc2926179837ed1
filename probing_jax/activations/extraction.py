"""What to read from a model, and how."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from types import UnionType
from typing import Any

import numpy as np

from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

BLOCK_SITES = ("residual", "attention", "mlp")
SITES = (*BLOCK_SITES, "embeddings", "final")
POOLINGS = ("last", "first", "mean", "max")
DTYPES = ("auto", "float32", "bfloat16")
PLACEHOLDER = "{text}"
# What is not saved with a probe, but chosen where it is used. So a folder from someone else can neither
# run remote code nor name the server that gets the user's texts and key.
MACHINE_SETTINGS = ("trust_remote_code", "api_base_url", "device_map", "batch_tokens", "pack")

_FIELD = r"""\{ *\w[^{}"',:\n]*(?::[^{}\s]*)?\}"""  # as in str.format or Jinja, but not JSON
_SWITCHES = ("chat", "trim", "skip_first", "skip_special", "trust_remote_code", "pack")
_TYPES: dict[str, tuple[type | UnionType, str]] = {
    **dict.fromkeys(_SWITCHES, (int | np.bool_ | None, "True or False")),
    **dict.fromkeys(("revision", "blocks", "api_base_url"), (str | None, "a string")),
    "chat_options": (Mapping, "a dict"),
}

Output = tuple[str, str]
"""A site and a pooling: one dump."""


@dataclass(frozen=True)
class Extraction:
    """Settings of an extraction. Every site is read with every pooling, in one pass.

    Attributes:
        layers: "all", or block numbers; negative ones count from the end.
        sites: Any of residual, attention, mlp, embeddings and final. The last two have one layer each.
        poolings: Any of last, first, mean and max.
        template: A prompt in which `{text}` stands for the text. Other braces are ordinary characters.
        chat: Send the prompt as a user's turn through the tokenizer's chat template.
        chat_options: Passed to that template, such as `enable_thinking` or `add_generation_prompt` (true unless
            given). `system` is a system message.
        max_length: The most tokens in a prompt. A longer text loses its end; the template stays whole.
        trim: Remove white space around each text.
        skip_first: Leave the first token, often an attention sink, out of the pooling.
        skip_special: Leave special tokens out of the pooling.
        dtype: What the model computes in. "auto" is float32, but bfloat16 on a GPU for a model that is stored in it.
        revision: A branch, tag or commit of a hub model.
        trust_remote_code: Run the Python code that comes with a model.
        device_map: As in transformers. "auto" is one GPU for each rank, or all of them for a model that needs them.
        blocks: Path of the module list that holds the blocks, for a model where it cannot be found.
        batch_tokens: Tokens in a forward pass; by default chosen for the device.
        pack: Compute shared prefixes once, where the model allows it.
        api_base_url: The server of `openai:` models; by default $OPENAI_BASE_URL, or OpenAI's.
    """

    layers: str | Sequence[int] = "all"
    sites: Sequence[str] = ("residual",)
    poolings: Sequence[str] = ("last",)
    template: str = PLACEHOLDER
    chat: bool = False
    chat_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    max_length: int = 512
    trim: bool = False
    skip_first: bool = False
    skip_special: bool = False
    dtype: str = "auto"
    revision: str | None = None
    trust_remote_code: bool = False
    device_map: str | Mapping[str, Any] = field(default="auto", hash=False)
    blocks: str | None = None
    batch_tokens: int | None = None
    pack: bool = True
    api_base_url: str | None = None

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _TYPES.items():
            if not isinstance(value := getattr(self, name), kind):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
        for name in _SWITCHES:
            object.__setattr__(self, name, bool(getattr(self, name)))
        object.__setattr__(self, "device_map", _device_map(self.device_map))
        object.__setattr__(self, "layers", check_layers(self.layers))
        object.__setattr__(self, "sites", _choices("site", self.sites, SITES))
        object.__setattr__(self, "poolings", _choices("pooling", self.poolings, POOLINGS))
        object.__setattr__(self, "chat_options", dict(self.chat_options))
        if self.dtype == "float16":
            raise InputError("dtype float16 overflows on the activations of models like Gemma-3. Use bfloat16.")
        _choices("dtype", [self.dtype], DTYPES)
        check_template(self.template)
        if self.chat_options and not self.chat:
            raise InputError("chat_options are given but chat is off. Turn chat on, or drop the options.")
        try:
            json.dumps(self.chat_options)
        except TypeError as error:
            raise InputError(f"chat_options must be plain JSON values, so they can be recorded: {error}.") from None
        for name in ("max_length", "batch_tokens"):
            if (value := getattr(self, name)) is None and name == "batch_tokens":
                continue
            if not _is_whole(value) or value < 1:
                raise InputError(f"{name} must be a positive whole number of tokens, not {value!r}.")
            object.__setattr__(self, name, int(value))

    @property
    def names_cpu(self) -> bool:
        return self.device_map in ("cpu", {"": "cpu"})

    @property
    def outputs(self) -> list[Output]:
        """The dumps that these settings ask for."""
        return [(site, pooling) for site in self.sites for pooling in self.poolings]

    def layers_at(self, site: str, depth: int) -> tuple[int, ...]:
        """Block numbers of a site's dump. The embeddings enter block 0, and the final state follows the last block."""
        if site in BLOCK_SITES:
            return resolve_layers(self.layers, depth)
        return (0,) if site == "embeddings" else (depth - 1,)


def resolve_layers(layers: str | Sequence[int], depth: int, model: str = "the model") -> tuple[int, ...]:
    """Block numbers counted from zero, in the order asked for, each once."""
    layers = check_layers(layers)
    if isinstance(layers, str):
        return tuple(range(depth))
    if unknown := [layer for layer in layers if not -depth <= layer < depth]:
        raise InputError(
            f"layers (--layers) asks for {unknown}, but {model} has {depth} layers. "
            f"Choose from 0 to {depth - 1}, or count back from -1, the last."
        )
    return tuple(dict.fromkeys(layer % depth for layer in layers))


def check_template(template: str) -> None:
    """Refuses a prompt template without exactly one place for the text."""
    if not isinstance(template, str) or template.count(PLACEHOLDER) != 1:
        raise InputError(f"The template must hold {PLACEHOLDER} exactly once, where the text goes: {template!r}.")


def template_warnings(template: str) -> list[str]:
    """A sentence on what looks like the name of a column, but is not filled in."""
    if not (fields := re.findall(_FIELD, template.replace(PLACEHOLDER, ""))):
        return []
    return [
        f"The template's {listing(dict.fromkeys(fields))} reaches the model as it stands, since only {PLACEHOLDER} is "
        "filled in. There is no text_format yet to build texts from several columns: join them into one column first."
    ]


def check_texts(texts: Iterable[str]) -> list[str]:
    """The texts as a list, refusing anything that no tokenizer takes."""
    if isinstance(texts, str):
        raise InputError("texts must be a list of strings, not one string. Put it in a list.")
    # A table would give the names of its columns, and a set has no order.
    if isinstance(texts, Mapping | set | frozenset) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise InputError(f"texts must be a list of strings, not a {type(texts).__name__}. Pass its column of texts.")
    texts = list(texts)
    if not texts:
        raise InputError("There are no texts to run the model on.")
    for row, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"Row {row} of the texts is {text!r}, not a string. Remove or convert it.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(f"Row {row} of the texts holds half of a surrogate pair. Mend its encoding.") from None
    return texts


def check_layers(layers: object) -> str | tuple[int, ...]:
    """Gives "all", or the numbers as a tuple."""
    if isinstance(layers, str) and layers == "all":
        return layers
    chosen: list[Any] = list(layers) if np.iterable(layers) else [layers]
    if not chosen or not all(map(_is_whole, chosen)):
        raise InputError(f'layers must be "all" or block numbers such as [0, 5, -1], not {layers!r}.')
    return tuple(int(layer) for layer in chosen)


def _is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _device_map(given: object) -> str | dict[str, Any]:
    """In a form that JSON holds. As in transformers, a number is a GPU, and None the CPU."""
    if isinstance(given, Mapping):
        return dict(given)
    if given is None or _is_whole(given):
        return "cpu" if given is None else f"cuda:{given}"
    if not isinstance(given, str) and type(given).__module__ != "torch":
        raise InputError(f'device_map must be "auto", a device or a dict, as in transformers, not {given!r}.')
    return str(given)


def _choices(name: str, given: Any, known: Sequence[str]) -> tuple[str, ...]:
    chosen = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    unknown = [repr(choice) for choice in chosen if not isinstance(choice, str) or choice not in known]
    if unknown or not chosen:
        raise InputError(f"Unknown {name} {', '.join(unknown) or '(none given)'}. Choose from {', '.join(known)}.")
    return tuple(dict.fromkeys(chosen))
