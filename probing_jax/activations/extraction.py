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

STREAM_SITES = ("residual", "attention", "mlp", "embeddings", "final")  # about as wide as the residual stream
END_SITES = ("embeddings", "final")  # one layer each
BLOCK_SITES = ("residual", "attention", "mlp", "heads", "neurons", "router")
MODULE_SITE = "module:"  # followed by a path within each block
SITES = (*BLOCK_SITES, *END_SITES)
POOLINGS = ("last", "first", "mean", "max", "none")
STORAGES = ("float32", "bfloat16")
TRUNCATIONS = ("end", "start")
QUANTIZATIONS = ("int8", "int4")
DTYPES = ("auto", "float32", "bfloat16", "mixed")
PLACEHOLDER = "{text}"
AUTO = "auto"  # as a pooling: the one that suits the model
DEFAULT_MAX_LENGTH = 512  # for a model that declares none
# What is not saved with a probe, but chosen where it is used. So a folder from someone else can neither
# run remote code nor name the server that gets the user's texts and key.
MACHINE_SETTINGS = ("trust_remote_code", "api_base_url", "device_map", "batch_tokens", "pack", "may_mix")

_FIELD = r"""\{ *\w[^{}"',:\n]*(?::[^{}\s]*)?\}"""  # as in str.format or Jinja, but not JSON
_MODULE, _POSITION = MODULE_SITE + r"\w+(\.\w+)*", r"0|-?[1-9]\d*"
_SWITCHES = ("chat", "trim", "skip_first", "skip_special", "last_turn", "skip_thinking", "trust_remote_code", "pack")
_TYPES: dict[str, tuple[type | UnionType, str]] = {
    **dict.fromkeys(_SWITCHES, (int | np.bool_ | None, "True or False")),
    **dict.fromkeys(("revision", "blocks", "api_base_url", "role"), (str | None, "a string")),
    "chat_options": (Mapping, "a dict"),
}

Output = tuple[str, str]
"""A site and a pooling: one dump."""


@dataclass(frozen=True)
class Extraction:
    """Settings of an extraction. Every site is read with every pooling, in one pass.

    Attributes:
        layers: "all", or block numbers; negative ones count from the end.
        sites: Any of residual, attention, mlp, heads, neurons, router, module:PATH, embeddings and final. The last
            two have one layer each.
        poolings: Any of last, first, mean, max, none (every token) and positions such as -2. They work on the tokens
            of a span or role where there is one. "auto" is the model's own, or else the mean for an encoder and the
            last token for a decoder.
        template: A prompt in which `{text}` stands for the text. Other braces are ordinary characters.
        chat: Send the prompt as a user's turn through the tokenizer's chat template.
        chat_options: Passed to that template, such as `enable_thinking` or `add_generation_prompt` (true unless
            given). `system` is a system message.
        max_length: The most tokens in a prompt; by default the model's own limit if it declares one, or else 512. A
            longer text is truncated; the template stays whole.
        trim: Remove white space around each text, and at the end of each span.
        skip_first: Leave the first token, often an attention sink, out of the pooling.
        skip_special: Leave special tokens out of the pooling.
        dtype: What the model computes in. "mixed" is float32, but for the products of the linear layers after the
            first blocks, which are in bfloat16. "auto" is float32, except for a model that is stored in bfloat16: that
            runs in bfloat16 on a GPU, and mixed on a CPU that has bfloat16 instructions.
        revision: A branch, tag or commit of a hub model.
        trust_remote_code: Run the Python code that comes with a model.
        device_map: As in transformers. "auto" is one GPU for each rank, or all of them for a model that needs them.
        blocks: Path of the module list that holds the blocks, for a model where it cannot be found.
        batch_tokens: Tokens in a forward pass; by default chosen for the device.
        pack: Compute shared prefixes once, where the model allows it.
        api_base_url: The server of `openai:` models; by default $OPENAI_BASE_URL, or OpenAI's.
        role: Read only what this role says in a conversation, without the template's tokens.
        last_turn: Only its last turn.
        skip_thinking: Not its thinking, which the model still sees.
        truncate: What a long text loses: its "end" or its "start".
        storage: What the dump is kept in: float32, or bfloat16 at half the size.
        quantize: int8 or int4, to quantise the weights as they load.
        untrained: The seed of random weights that replace the model's own.
        may_mix: Whether "auto" may be mixed. Under a paper's recipe it may not.
    """

    layers: str | Sequence[int] = "all"
    sites: Sequence[str] = ("residual",)
    poolings: Sequence[str] = (AUTO,)
    template: str = PLACEHOLDER
    chat: bool = False
    chat_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    max_length: int | None = None
    trim: bool = True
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
    role: str | None = None
    last_turn: bool = False
    skip_thinking: bool = False
    truncate: str = "end"
    storage: str = "float32"
    quantize: str | None = None
    untrained: int | None = None
    may_mix: bool = True

    def __post_init__(self) -> None:
        for name, (kind, wanted) in _TYPES.items():
            if not isinstance(value := getattr(self, name), kind):
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
        for name in _SWITCHES:
            object.__setattr__(self, name, bool(getattr(self, name)))
        object.__setattr__(self, "device_map", _device_map(self.device_map))
        object.__setattr__(self, "layers", check_layers(self.layers))
        object.__setattr__(self, "sites", _choices("site", self.sites, (*SITES, f"{MODULE_SITE}PATH"), _MODULE))
        object.__setattr__(self, "poolings", _choices("pooling", self.poolings, (AUTO, *POOLINGS, "-2"), _POSITION))
        object.__setattr__(self, "chat_options", dict(self.chat_options))
        if self.dtype == "float16":
            raise InputError("dtype float16 overflows on the activations of models like Gemma-3. Use bfloat16.")
        _choices("dtype", [self.dtype], DTYPES)
        check_template(self.template)
        _choices("truncate", [self.truncate], TRUNCATIONS)
        _choices("storage", [self.storage], STORAGES)
        if self.quantize is not None:
            _choices("quantize", [self.quantize], QUANTIZATIONS)
        if self.untrained is not None:
            if not _is_whole(self.untrained) or self.untrained < 0:
                raise InputError(f"untrained must be a seed such as 0, or None, not {self.untrained!r}.")
            object.__setattr__(self, "untrained", int(self.untrained))
        if (self.last_turn or self.skip_thinking) and self.role is None:
            raise InputError('last_turn and skip_thinking narrow a role. Give role (--role) too, such as "assistant".')
        if ("heads", "none") in self.outputs:
            raise InputError("Site heads cannot be read with pooling none. Pool it, or read it in another run.")
        try:
            json.dumps(self.chat_options)
        except TypeError as error:
            raise InputError(f"chat_options must be plain JSON values, so they can be recorded: {error}.") from None
        for name in ("max_length", "batch_tokens"):
            if (value := getattr(self, name)) is None:
                continue
            if not _is_whole(value) or value < 1:
                raise InputError(f"{name} must be a positive whole number of tokens, not {value!r}.")
            object.__setattr__(self, name, int(value))

    @property
    def token_limit(self) -> int:
        """`max_length` as a number. `Model.resolve` gives settings in which it follows the model."""
        return self.max_length or DEFAULT_MAX_LENGTH

    @property
    def weights_dtype(self) -> str:
        """What the model is held in."""
        return "float32" if self.dtype == "mixed" else self.dtype

    @property
    def names_cpu(self) -> bool:
        return self.device_map in ("cpu", {"": "cpu"})

    @property
    def outputs(self) -> list[Output]:
        """The dumps that these settings ask for."""
        return [(site, pooling) for site in self.sites for pooling in self.poolings]

    def layers_at(self, site: str, depth: int) -> tuple[int, ...]:
        """Block numbers of a site's dump. The embeddings enter block 0, and the final state follows the last block."""
        if site not in END_SITES:
            return resolve_layers(self.layers, depth)
        return (0,) if site == "embeddings" else (depth - 1,)


def position_of(pooling: str) -> int | None:
    """The index of the one token that a pooling reads, if it reads just one."""
    return int(pooling) if re.fullmatch(_POSITION, pooling) else {"first": 0, "last": -1}.get(pooling)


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
        "filled in. To build texts from several columns, use text_format (--text_format)."
    ]


def check_texts(texts: Iterable[str]) -> list[str]:
    """The texts as a list, refusing anything that no tokenizer takes."""
    return [check_text(row, text) for row, text in enumerate(listed_texts(texts))]


def listed_texts(texts: Iterable[Any]) -> list[Any]:
    if isinstance(texts, str):
        raise InputError("texts must be a list of strings, not one string. Put it in a list.")
    # A table would give the names of its columns, and a set has no order.
    if isinstance(texts, Mapping | set | frozenset) or hasattr(texts, "columns") or not isinstance(texts, Iterable):
        raise InputError(f"texts must be a list of strings, not a {type(texts).__name__}. Pass its column of texts.")
    texts = list(texts)
    if not texts:
        raise InputError("There are no texts to run the model on.")
    return texts


def check_text(row: int, text: object) -> str:
    if not isinstance(text, str):
        raise InputError(f"Row {row} of the texts is {text!r}, not a string. Remove or convert it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError(f"Row {row} of the texts holds half of a surrogate pair. Mend its encoding.") from None
    return text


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


def _choices(name: str, given: Any, known: Sequence[str], like_last: str = "") -> tuple[str, ...]:
    """Where the last of `known` is only an example, `like_last` is the pattern that it stands for."""
    chosen = list(given) if np.iterable(given) and not isinstance(given, str) else [given]
    chosen = [str(choice) if _is_whole(choice) else choice for choice in chosen]
    allowed = re.compile("|".join([*known, like_last] if like_last else known))
    unknown = [repr(choice) for choice in chosen if not isinstance(choice, str) or not allowed.fullmatch(choice)]
    if unknown or not chosen:
        options = ", ".join(known) + (" and the like" if like_last else "")
        raise InputError(f"Unknown {name} {', '.join(unknown) or '(none given)'}. Choose from {options}.")
    return tuple(dict.fromkeys(chosen))
