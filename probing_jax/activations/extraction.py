"""What to read from a model, and how."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from numbers import Integral
from types import UnionType
from typing import Any, NamedTuple

import numpy as np

from probing_jax.errors import InputError
from probing_jax.support.phrases import listing

STREAM_SITES = ("residual", "attention", "mlp", "embeddings", "final")  # about as wide as the residual stream
END_SITES = ("embeddings", "final")
ONE_LAYER_SITES = (*END_SITES, "output")
BLOCK_SITES = ("residual", "attention", "mlp", "heads", "neurons", "router")
MODULE_SITE = "module:"  # followed by a path within each block
SITES = (*BLOCK_SITES, *ONE_LAYER_SITES, "sae")
DERIVED_SITES = ("output", "sae")  # computed from another site, by modules that are not the model's
POOLINGS = ("last", "first", "mean", "max", "none")
_CHOICES = {
    "dtype": ("auto", "float32", "bfloat16", "mixed"),
    "storage": ("float32", "bfloat16"),
    "truncate": ("end", "start"),
    "quantize": ("int8", "int4"),
}
PLACEHOLDER = "{text}"
AUTO = "auto"  # as a pooling: the one that suits the model
DEFAULT_MAX_LENGTH = 512  # for a model that declares none
# What is not saved with a probe, but chosen where it is used. So a folder from someone else can neither
# run remote code nor name the server that gets the user's texts and key.
MACHINE_SETTINGS = ("trust_remote_code", "api_base_url", "device_map", "batch_tokens", "pack", "may_mix")

_FIELD = r"""\{ *\w[^{}"',:\n]*(?::[^{}\s]*)?\}"""  # as in str.format or Jinja, but not JSON
_MODULE, _POSITION = MODULE_SITE + r"\w+(\.\w+)*", r"0|-?[1-9]\d*"
_TYPES: dict[object, tuple[type | UnionType, str]] = {  # by a field's annotation
    bool: (int | np.bool_ | None, "True or False"),
    str | None: (str | None, "a string"),
    Mapping[str, Any]: (Mapping, "a dict"),
}
_LEAST = {"max_length": 1, "batch_tokens": 1, "untrained": 0}

Output = tuple[str, str]
"""A site and a pooling: one dump."""


class SaeSource(NamedTuple):
    """A sparse autoencoder's folder, file or hub path. `Model.resolve` fills in the rest from its files."""

    path: str
    layer: int | None = None
    site: str | None = None
    size: int = 0  # its latents
    hash: str | None = None


@dataclass(frozen=True)
class Extraction:
    """Settings of an extraction. Every site is read with every pooling, in one pass.

    A field means what the flag of its name does, and `settings/stages/model.py` describes those.

    Attributes:
        layers: "all", or block numbers; negative ones count from the end.
        sites, poolings: the flags `site` and `pooling`.
        untrained: the seed of random weights that replace the model's own.
        may_mix: whether dtype "auto" may be mixed. Under a paper's recipe it may not.
        modules: the hash of the modules that make site output, which `Model.resolve` fills in.
        latents: the only ones to keep of site sae.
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
    modules: str | None = None
    sae: Sequence[SaeSource] = ()
    sae_check: bool = True
    latents: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if self.dtype == "float16":
            raise InputError("dtype float16 overflows on the activations of models like Gemma-3. Use bfloat16.")
        store = partial(object.__setattr__, self)
        for each in fields(self):
            kind, wanted = _TYPES.get(each.type, (object, ""))
            if not isinstance(value := getattr(self, each.name), kind):
                raise InputError(f"{each.name} must be {wanted}, not {value!r}.")
            if each.type is bool:
                store(each.name, bool(value))
            if each.name in _CHOICES and value != each.default:
                _choices(each.name, [value], _CHOICES[each.name])
            if each.name in _LEAST and value is not None:
                store(each.name, check_count(each.name, value, _LEAST[each.name]))
        store("device_map", _device_map(self.device_map))
        store("layers", check_layers(self.layers))
        store("sites", _choices("site", self.sites, (*SITES, f"{MODULE_SITE}PATH"), _MODULE))
        store("poolings", _choices("pooling", self.poolings, (AUTO, *POOLINGS, "-2"), _POSITION))
        store("sae", _sae_sources(self.sae))
        store("chat_options", dict(self.chat_options))
        check_template(self.template)
        if self.sites == ("output",) and self.poolings != (AUTO,):
            raise InputError(
                "Site output is pooled as the model declares. Remove pooling (--pooling), or read site final."
            )
        if "sae" in self.sites and not self.sae:
            raise InputError("Site sae is the latents of a sparse autoencoder. Name one with sae (--sae).")
        if (self.last_turn or self.skip_thinking) and self.role is None:
            raise InputError('last_turn and skip_thinking narrow a role. Give role (--role) too, such as "assistant".')
        if ("heads", "none") in self.outputs:
            raise InputError("Site heads cannot be read with pooling none. Pool it, or read it in another run.")
        try:
            json.dumps(self.chat_options)
        except TypeError as error:
            raise InputError(f"chat_options must be plain JSON values, so they can be recorded: {error}.") from None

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
        return [(site, pooling) for site in self.sites for pooling in ([AUTO] if site == "output" else self.poolings)]

    @property
    def has_tokens(self) -> bool:
        """Whether the first site's vectors can be kept for every token, at a size that suits shading texts."""
        return self.sites[0] not in ("heads", *DERIVED_SITES)

    def only(self, output: Output) -> "Extraction":
        """The settings that make one of the dumps."""
        site, pooling = output
        modules, sae = self.modules if site == "output" else None, self.sae if site == "sae" else ()
        return replace(self, sites=[site], poolings=[pooling], modules=modules, sae=sae)

    def layers_at(self, site: str, depth: int) -> tuple[int, ...]:
        """Block numbers of a site's dump. The embeddings enter block 0, and the final state follows the last block."""
        if site not in ONE_LAYER_SITES:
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


def check_count(name: str, value: Any, least: int = 1) -> int:
    if not _is_whole(value) or value < least:
        raise InputError(f"{name} must be a {'positive whole number' if least else 'seed such as 0'}, not {value!r}.")
    return int(value)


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


def _sae_sources(given: Any) -> tuple[SaeSource, ...]:
    """From a path, "LAYER=PATH", a list of those or of stored sources, or a dict by layer."""
    if isinstance(given, Mapping):
        given = [(path, layer) for layer, path in given.items()]
    found = []
    for each in given if isinstance(given, list | tuple) else [] if given is None else [given]:
        if isinstance(each, str) and (match := re.fullmatch(r"(-?\d{1,9})=(.+)", each)):
            each = match[2], int(match[1])
        path, layer, *known = each if isinstance(each, list | tuple) and len(each) in (2, 5) else (each, None)
        if not isinstance(path, str | os.PathLike) or not (layer is None or _is_whole(layer)):
            raise InputError(
                f"sae must be a folder, a file or a hub path, a list of them, or a dict by layer: {given!r:.80}."
            )
        found.append(SaeSource(os.fspath(path), None if layer is None else int(layer), *known))
    return tuple(found)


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
