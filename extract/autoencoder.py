"""Site sae: each token is encoded by a sparse autoencoder, and the latents are then pooled."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import embedding_bag

from extract.hooked_model import HookedModel
from extract.pooling import Pooler
from probing_jax.activations.extraction import Extraction, SaeSource
from probing_jax.errors import InputError
from probing_jax.models.autoencoders import find_autoencoder, tensor_name

_BLOCK = 2**24  # latents that are held at once, over all tokens
# An autoencoder of another model, or of another kind of site, falls to about zero or below. Sound ones pass a half.
_LEAST_SHARE, _LOW_SHARE = 0.2, 0.5
_ENOUGH_TOKENS = 256  # to measure a variance
_SWAMPING = 10  # times the usual length of a token's latents

PLAIN_TEXT = """\
The council met on Tuesday to discuss the new bridge, which has been closed since the floods in March. Engineers said
that repairs would take about eighteen months and cost more than had been expected. "We know that people are tired of
waiting," the mayor told reporters, "but we have to get this right."

I tried the recipe last weekend, and my kids loved it. First, heat the oven to 200 degrees and chop two onions. If you
don't have fresh tomatoes, a can will do just fine. Has anyone tried it with rice?

Cells get their energy by breaking down sugar, a process known as respiration. In 1937 a German scientist described the
cycle of reactions that now bears his name. The function returns an empty list when the file cannot be found, so check
the path before you call it. She opened the door, looked out at the rain, and decided to stay at home after all."""
"""Model-written prose, which an autoencoder of a general model should reconstruct whatever the user's texts are."""


class _Encoder:
    """One autoencoder, in float32."""

    def __init__(self, source: SaeSource, may_centre: bool) -> None:
        self.path, self.about = source.path, find_autoencoder(source.path)
        self.centred, file = may_centre and self.about.centred, self.about.weights
        try:
            stored = (
                {name: torch.from_numpy(x) for name, x in np.load(file).items()}
                if file.suffix == ".npz"
                else load_file(file)
            )
        except Exception as error:  # each format has errors of its own
            raise InputError(f"{file} is damaged ({error}). Save or download it again.") from None
        self._w = w = {tensor_name(name): tensor.float() for name, tensor in stored.items()}
        if "encoder.weight" in w:
            w["W_enc"] = w.pop("encoder.weight").T
        self.width, self.size = w["W_enc"].shape
        if self.about.embedding_scale:
            w["W_enc"], w["W_dec"] = w["W_enc"] / math.sqrt(self.width), w["W_dec"] * math.sqrt(self.width)
        if self.about.by_decoder_norm:
            w["norms"] = w["W_dec"].norm(dim=1)
        self._decoder = w.pop("W_dec")  # stays on the host, since only the check needs it

    def blocks(self, x: Float[Tensor, "tokens width"]) -> Iterator[Float[Tensor, "block latents"]]:
        """The latents of a few tokens at a time."""
        self._w = {name: tensor.to(x.device) for name, tensor in self._w.items()}
        for block in x.split(max(1, _BLOCK // self.size)):
            yield self._latents(self._normalised(block)[0])

    def reconstructed(self, x: Float[Tensor, "tokens width"]) -> float:
        """One less the squared error over the tokens' variance."""
        w = {name: tensor.cpu() for name, tensor in self._w.items() if name != "W_enc"}
        factor = w.get("scaling_factor", 1) / w.get("norms", 1)
        decoded = torch.cat([(latents.cpu() * factor) @ self._decoder for latents in self.blocks(x)]) + w["b_dec"]
        inputs, scale, shift = self._normalised(x.cpu())
        if "W_skip" in w:
            decoded += inputs @ w["W_skip"].T
        target = inputs * scale + shift
        share = 1 - ((decoded - inputs) * scale).square().sum() / (target - target.mean(0)).square().sum()
        return float(share.nan_to_num(-math.inf))

    def _normalised(self, x: Tensor) -> tuple[Tensor, Tensor | float, Tensor | float]:
        """What the encoder reads, and the scale and shift that undo the normalising."""
        x = x.float()
        if self.centred:
            x = x - x.mean(1, keepdim=True)
        if self.about.norm == "layer_norm":
            scale, shift = x.std(1, keepdim=True) + 1e-5, x.mean(1, keepdim=True)
            return (x - shift) / scale, scale, shift
        if self.about.norm == "constant_norm_rescale":
            scale = x.norm(dim=1, keepdim=True) / math.sqrt(self.width)
            return x / scale, scale, 0.0
        return x, 1.0, 0.0

    def _latents(self, x: Tensor) -> Tensor:
        w, kind = self._w, self.about.kind
        z = (x - w["b_dec"] if self.about.subtracts_bias else x) @ w["W_enc"]
        if kind == "gated":
            return (z * w["r_mag"].exp() + w["b_mag"]).relu_() * (z + w["b_gate"] > 0)
        z += w["b_enc"]
        if kind == "jumprelu":
            return z.masked_fill_(z <= w["threshold"], 0).relu_()
        if kind == "standard":
            return z.relu_()
        if "norms" in w:
            z *= w["norms"]
        groups, k = (z[:, None], self.about.k) if kind == "topk" else (z.unflatten(1, (self.about.k, -1)), 1)
        largest, places = groups.topk(k, sorted=False)
        return groups.zero_().scatter_(2, places, largest.relu_()).flatten(1)


class Latents:
    """A `Readout` with an autoencoder for each of `layers`, at a site of this model."""

    def __init__(self, settings: Extraction, layers: Sequence[int], hooked: HookedModel) -> None:
        # TransformerLens centres a model's weights only where its LayerNorms make that harmless.
        may_centre = any(isinstance(module, torch.nn.LayerNorm) for module in hooked.stack.modules())
        sources = {source.layer: source for source in settings.sae}
        self._encoders, self._layers = [_Encoder(sources[layer], may_centre) for layer in layers], layers
        self._stops = settings.sae_check
        self._kept = list(settings.latents) if settings.latents else slice(None)
        self.site, self.width = str(settings.sae[0].site), len(settings.latents or range(settings.sae[0].size))
        for encoder in self._encoders:
            if encoder.width != (width := hooked.widths[self.site]):
                raise InputError(
                    f"The autoencoder {encoder.path} reads vectors of width {encoder.width:,}, but those of site "
                    f"{self.site} have {width:,}. Use the model and the site that it was trained on."
                )
        self.shares: list[float] = []
        self.notes: list[str] = []

    def check(self, own: Float[np.ndarray, "layers tokens width"], plain: Float[np.ndarray, "layers _ width"]) -> None:
        """Measures `shares` on some of a dataset's tokens. Stops if `PLAIN_TEXT` is not reconstructed either."""
        sample = own if own.shape[1] >= _ENOUGH_TOKENS else np.concatenate([own, plain], 1)
        self.shares, self.notes = [], []
        for encoder, layer, x, prose in zip(
            self._encoders, self._layers, torch.from_numpy(sample), torch.from_numpy(plain), strict=True
        ):
            if encoder.centred is None:  # decided on the fixed text, so that a text's latents do not depend on others
                encoder.centred = False
                as_it_is, encoder.centred = encoder.reconstructed(prose), True
                encoder.centred = encoder.reconstructed(prose) > as_it_is
            self.shares.append(share := encoder.reconstructed(x))
            place = f"site {self.site}, layer {layer}"
            found = f"The autoencoder {encoder.path} reconstructs {share:.0%} of the variance at {place}"
            if self._stops and share < _LEAST_SHARE and encoder.reconstructed(prose) < _LEAST_SHARE:
                raise InputError(
                    f"{found}, so it was not trained there, or not on this model. Check the model, its revision, the "
                    "site and the layer. To use it all the same, turn sae_check off (--nosae_check)."
                )
            if share < _LOW_SHARE:
                self.notes.append(f"{found}. Its latents miss much of what the model holds for these texts.")

    def first_token_notes(self, tokens: Float[np.ndarray, "layers tokens width"]) -> Iterator[str]:
        """For a pooling that takes in a text's first token, which the share of variance leaves out."""
        for encoder, layer, x in zip(self._encoders, self._layers, torch.from_numpy(tokens), strict=True):
            lengths = torch.cat([latents.norm(dim=1) for latents in encoder.blocks(x)])
            if lengths[0] > _SWAMPING * lengths.median() > 0:
                yield (
                    f"At layer {layer} the latents of a text's first token are {lengths[0] / lengths.median():,.0f} "
                    "times as large as usual, and swamp the others. Leave it out with skip_first (--skip_first)."
                )

    def pool(self, index: int, tokens: Tensor, pooler: Pooler, pooling: str) -> Tensor:
        encoder = self._encoders[index]
        if (picked := pooler.picked(pooling)) is not None:
            return torch.cat([block[:, self._kept] for block in encoder.blocks(tokens[picked.to(tokens.device)])])
        # A token that several examples share is encoded once. No latent is negative, so zero is neutral to a maximum.
        rows, members = pooler.members.to(tokens.device).unique(return_inverse=True)
        counts = pooler.counts.to(tokens.device)
        owners = torch.repeat_interleave(counts)
        pooled, start = torch.zeros(len(counts), self.width, device=tokens.device), 0
        for block in encoder.blocks(tokens[rows]):
            inside = (members >= start) & (members < start + len(block))
            examples, sizes = owners[inside].unique_consecutive(return_counts=True)
            mode = "max" if pooling == "max" else "sum"
            part = embedding_bag(members[inside] - start, block[:, self._kept], sizes.cumsum(0) - sizes, mode=mode)
            pooled[examples] = pooled[examples].maximum(part) if pooling == "max" else pooled[examples] + part
            start += len(block)
        return pooled + pooler.faults(tokens) if pooling == "max" else pooled / counts[:, None]
