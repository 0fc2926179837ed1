"""Site output: a sentence-transformers model's own pooling, dense and normalising modules, on the last hidden state."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_utils import load_state_dict

from extract.pooling import Pooler
from probing_jax.errors import InputError
from probing_jax.models.sentence_modules import Module

# Each mode with its switch in older configs, in the order in which those join several.
_SWITCHES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_POOLINGS = {"cls": "first", "lasttoken": "last"}


class SentenceEmbedding:
    """A `Readout`. `width` is given as that of the last hidden state."""

    site = "final"

    def __init__(self, modules: Sequence[Module], tokenizer: Any, width: int) -> None:
        general, pooling = modules[0].config, modules[1].config
        if general.get("do_lower_case") and tokenizer.encode("The Cat") != tokenizer.encode("the cat"):
            raise InputError(
                "This model lower-cases texts before its tokenizer sees them. Lower-case them yourself, and set "
                "do_lower_case to false in a copy of its sentence_bert_config.json."
            )
        older = [mode for mode, switch in _SWITCHES.items() if pooling.get(f"pooling_mode_{switch}")]
        modes = pooling.get("pooling_mode") or older or "mean"
        self._modes, self._kept = [modes] if isinstance(modes, str) else modes, general.get("truncate_dim")
        try:
            self._steps = [_step(module) for module in modules[2:] if module.kind != "Dropout"]
            alone = Pooler([[0]], [], torch.device("cpu"))
            self.width = self.pool(0, torch.ones(1, width), alone, "").shape[1]
        except Exception as error:  # each format of weights has errors of its own
            raise InputError(
                f"The model's sentence-transformers modules cannot be run ({error!r:.300}). Save or download it again, "
                "or read site final."
            ) from None

    def pool(self, index: int, tokens: Tensor, pooler: Pooler, pooling: str) -> Tensor:
        x = torch.cat([_pooled(tokens, pooler, mode) for mode in self._modes], 1).cpu()
        for step in self._steps:
            x = step(x)
        return x[:, : self._kept]


def _pooled(tokens: Tensor, pooler: Pooler, mode: str) -> Tensor:
    counts = pooler.counts.to(tokens.device)[:, None]
    if mode == "mean_sqrt_len_tokens":
        return pooler.pool(tokens, "sum") / counts.sqrt()
    if mode == "weightedmean":
        ranks = torch.cat([torch.arange(1.0, count + 1) for count in pooler.counts.tolist()])
        return pooler.pool(tokens, "sum", ranks.to(tokens.device)) / (counts * (counts + 1) / 2)
    return pooler.pool(tokens, _POOLINGS.get(mode, mode))


def _step(module: Module) -> Callable[[Tensor], Tensor]:
    config = module.config
    if module.kind == "Normalize":
        return functional.normalize
    if any(config.get(f"module_{end}_name") not in (None, "sentence_embedding") for end in ("input", "output")):
        raise ValueError("a dense module works on something other than the embedding")
    weights = {name: tensor.float() for name, tensor in load_state_dict(str(module.weights), weights_only=True).items()}
    if module.kind == "LayerNorm":
        scale = weights["norm.weight"]
        return partial(functional.layer_norm, normalized_shape=scale.shape, weight=scale, bias=weights["norm.bias"])
    # Only PyTorch's own activations, so that a config runs no code.
    package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    if not package.startswith("torch.nn") or name not in (*nn.modules.activation.__all__, "Identity"):
        raise ValueError(f"{package}.{name} is not an activation of torch.nn")
    activation = getattr(nn, name)()

    def dense(x: Tensor) -> Tensor:
        y = activation(functional.linear(x, weights["linear.weight"], weights.get("linear.bias")))
        if not config.get("use_residual"):
            return y
        return y + (functional.linear(x, weights["residual.weight"]) if "residual.weight" in weights else x)

    return dense
