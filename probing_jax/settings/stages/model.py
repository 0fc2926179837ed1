"""What is read from a model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from probing_jax.activations.extraction import AUTO, Extraction
from probing_jax.errors import InputError
from probing_jax.models.replies import Sampling
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag
from probing_jax.settings.kinds import layer_numbers

LAYER_RULES = ("patching", "paper")


def _by_layer(value: Any) -> object:
    return kinds.TEXTS.take(
        [f"{layer}={path}" for layer, path in value.items()] if isinstance(value, Mapping) else value
    )


_AUTOENCODERS = kinds.TEXTS._replace(wanted="a path, a list of paths, or a dict of them by layer", take=_by_layer)


@dataclass(frozen=True, kw_only=True, eq=False)
class ModelSettings(Settings):
    """What is read from a model, and how it is run."""

    title = "Extraction"

    layers: str = flag(kinds.LAYERS, "all; numbers and ranges such as 0,4-8,-1; patching; or paper.", "all", key=True)
    site: Sequence[str] = flag(
        kinds.TEXTS,
        "What is read: residual, attention, mlp, heads, neurons, router, module:PATH, embeddings, final, or output "
        "(a sentence-transformers model's own embedding); with --sae, sae for its latents alone.",
        ("residual",),
    )
    pooling: Sequence[str] = flag(
        kinds.NAMES,
        "How tokens become a vector: last, first, mean, max, or a position such as -2. none keeps all. "
        "By default the model's own, the mean of an encoder, or a decoder's last.",
        (),
        key=True,
    )
    sae: Sequence[str] = flag(
        _AUTOENCODERS,
        "Sparse autoencoders, as folders, files or hub paths, whose latents are probed beside the raw activations. "
        "LAYER=PATH where the files do not name the layer.",
        (),
    )
    sae_check: bool = flag(kinds.SWITCH, "Stop if an autoencoder fails to reconstruct the activations.", True)
    template: str = flag(kinds.TEXT, "A prompt, with {text} where the text goes.", "{text}")
    chat: bool = flag(kinds.SWITCH, "Send the prompt through the tokenizer's chat template.", False)
    chat_options: str | None = flag(kinds.JSON, 'JSON for that template, such as {"enable_thinking": false}.')
    role: str | None = flag(kinds.TEXT, "Read only what this role says in a conversation, such as assistant.")
    last_turn: bool = flag(kinds.SWITCH, "Read only that role's last turn.", False)
    skip_thinking: bool = flag(kinds.SWITCH, "Leave that role's thinking out of the pooling.", False)
    max_length: int | None = flag(
        kinds.INTEGER, "The most tokens in a prompt; by default the model's own limit, or 512."
    )
    truncate: str = flag(kinds.choice("end", "start"), "What a longer text loses.", "end")
    trim: bool = flag(kinds.SWITCH, "Remove the whitespace around each text.", True)
    skip_first: bool = flag(kinds.SWITCH, "Leave the first token out of the pooling.", False)
    skip_special: bool = flag(kinds.SWITCH, "Leave special tokens out of the pooling.", False)
    dtype: str = flag(
        kinds.TEXT,
        "float32, bfloat16, or mixed (float32 with bfloat16 products). auto is float32, unless the model is stored in "
        "bfloat16 and the device has instructions for it.",
        "auto",
    )
    storage: str = flag(kinds.choice("float32", "bfloat16"), "Of the activations. bfloat16 halves them.", "float32")
    quantize: str | None = flag(kinds.choice("int8", "int4"), "Quantise the model's weights as they are loaded.")
    revision: Sequence[str] = flag(
        kinds.TEXTS, "Branches, tags or commits of a hub model, such as its checkpoints.", ()
    )
    blocks: str | None = flag(
        kinds.TEXT, "The path of the module list that holds the blocks, where it cannot be found."
    )
    api_base_url: str | None = flag(kinds.TEXT, "The server of openai: models.")
    max_new_tokens: int = flag(kinds.INTEGER, "The most tokens in a generated reply.", Sampling.max_new_tokens)
    samples: int = flag(kinds.INTEGER, "Replies to generate for each prompt.", Sampling.samples)
    temperature: float = flag(kinds.NUMBER, "Of the sampling. 0 takes the likeliest token.", Sampling.temperature)
    top_p: float = flag(kinds.NUMBER, "Sample from the likeliest tokens that have this probability.", Sampling.top_p)
    device_map: str = flag(kinds.JSON, "Where the model goes, as in transformers.", "auto", local=True)
    batch_tokens: int | None = flag(kinds.INTEGER, "Tokens in a forward pass.", local=True)
    pack: bool = flag(kinds.SWITCH, "Compute shared prefixes once.", True, local=True)
    trust_remote_code: bool = flag(kinds.SWITCH, "Run the Python code that comes with a model.", False, local=True)

    @property
    def layer_numbers(self) -> list[int]:
        """None are listed where all are meant."""
        return [] if self.layers == "all" else layer_numbers("layers", self.layers)

    def sampling(self, seed: int) -> Sampling:
        return Sampling(self.max_new_tokens, self.samples, self.temperature, self.top_p, seed)

    def extraction(self, revision: str | None = None) -> Extraction:
        """For one of the revisions; by default the first."""
        namesakes = {each.name: getattr(self, each.name) for each in fields(Extraction) if hasattr(self, each.name)}
        converted: dict[str, Any] = {
            "layers": "all" if self.layers in LAYER_RULES else self.layer_numbers or "all",
            "sites": self.site,
            "poolings": self.pooling or [AUTO],
            "revision": revision or next(iter(self.revision), None),
            "chat_options": _json_object("chat_options", self.chat_options or "{}"),
            "device_map": _json_object("device_map", self.device_map)
            if self.device_map[:1] == "{"
            else self.device_map,
        }
        return Extraction(**namesakes | converted)


def _json_object(name: str, text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise InputError(f'--{name} must be a JSON object, such as {{"name": true}}, not {text!r}.') from None
