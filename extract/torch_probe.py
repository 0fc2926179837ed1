"""An export as a PyTorch module. This file needs no other library."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from probing_jax.activations.extraction import position_of
from probing_jax.errors import InputError
from probing_jax.models.export import SEQUENCES, Export

Vectors = Float[Tensor, "batch tokens layers width"]
_Heads = Float[Tensor, "batch tokens networks heads outputs"]


class TorchProbe(nn.Module):
    """What `extract.load_monitor` returns. It computes in float32, on the device of what it is given.

    Attributes:
        threshold, running_threshold: those that it was exported with, or None.
        layers, classes, label_names: the blocks that it reads, and what it predicts.
    """

    def __init__(self, export: Export) -> None:
        super().__init__()
        self._export, self._spreads = export, export.spreads
        self.threshold, self.running_threshold = export.threshold, export.running_threshold
        self.layers, self.classes, self.label_names = export.layers, export.classes, export.label_names
        # Not buffers, which would be rounded when a model that holds this module is cast to fewer bits.
        self._weights: dict[torch.device, dict[str, Tensor]] = {}

    def forward(self, x: Tensor | Sequence[Tensor], mask: Tensor | None = None) -> Float[Tensor, "batch ..."]:
        """What `decision_function` gives.

        Args:
            x: pooled vectors [batch, width]; or tokens [batch, tokens, width], which it pools as the probe was fitted.
                A probe of several layers takes a list or a further first axis of them.
            mask: [batch, tokens], true on the tokens to read. A row without any gets NaN.
        """
        export, is_sequence = self._export, self._export.network in SEQUENCES
        each = list(x) if isinstance(x, list | tuple) or len(self.layers) > 1 else [x]
        if len(each) != len(self.layers) or not all(isinstance(part, Tensor) and part.numel() for part in each):
            raise InputError(
                f"This probe takes one tensor, not empty, for each of the layers {self.layers}. Hook the modules that "
                "its file names, or use extract.monitor: the last of `hidden_states` is after the final norm."
            )
        x = torch.stack(each, -2)  # type: ignore[arg-type]
        if x.shape[-2:] != (len(self.layers), export.width) or x.ndim not in (4, 3 + is_sequence):
            shapes = f"[batch, tokens, {export.width}]" + ("" if is_sequence else f" or [batch, {export.width}]")
            raise InputError(f"This probe takes {shapes} of each of the layers {self.layers}, not {[*x.shape[:-2]]}.")
        if x.ndim == 3:
            scores = self.per_token(x[:, None])
        else:
            read = x.new_ones(x.shape[:2]) if mask is None else torch.as_tensor(mask, device=x.device)
            if read.shape != x.shape[:2] or (read < 0).any():
                raise InputError(f"The mask must have shape {[*x.shape[:2]]}, with 1 on the tokens to read, else 0.")
            scores = self.running(self.per_token(x) if is_sequence else x, read.bool(), x.shape[1] - 1)
        return scores[:, 0] if export.has_axis else scores[:, 0, 0]

    def per_token(self, x: Vectors) -> Tensor:
        """Each token's logits; or for a sequence probe its query and its values, for each network and head."""
        x, network = x.float().flatten(2), self._export.network
        if self._export.own:
            return x.new_tensor(self._export.own(x.flatten(0, 1).cpu().numpy())).unflatten(0, x.shape[:2])
        w = self._on(x.device)
        with torch.autocast(x.device.type, enabled=False):
            if network == "linear":
                return x @ w["weight"].T + w["bias"]
            if network == "mlp":
                return (x @ w["0.weight"].T + w["0.bias"]).relu() @ w["2.weight"].T + w["2.bias"]
            x = (x[:, :, None] - w["mean"]) * w["inverse"]
            x = x * w["far"] / x.square().mean(-1, keepdim=True).sqrt().maximum(w["far"])
            units = torch.einsum("btnw,nwu->btnu", x, w["kernel"]) + w["hidden_bias"]
            return torch.einsum("btnu,nuho->btnho", units.relu(), torch.cat([w["queries"][..., None], w["values"]], -1))

    def running(
        self, x: Tensor, read: Bool[Tensor, "batch tokens"], since: int = 0
    ) -> Float[Tensor, "batch _ outputs"]:
        """The score of the tokens that are `read`, up to each position from `since` on; NaN while they are too few.

        `x` holds the vectors, or for a sequence probe what `per_token` gives.
        """
        rows = torch.arange(len(x), device=x.device)[:, None]
        last = read.cumsum(1)[:, since:] - 1
        # With each row's tokens moved to its front, every pooling is a cumulative one that needs no mask.
        order = (~read).byte().argsort(dim=1, stable=True)[:, : max(int(last.max()), 0) + 1]
        x = x[rows, order].float()
        if self._export.network in SEQUENCES:
            scores = self._pooled_heads(x)[rows, last]
        elif (position := position_of(self._export.pooling)) is not None:
            last = last + 1 + position if position < 0 else torch.where(last >= position, position, -1)
            scores = self.per_token(x[rows, last.clamp(min=0)])
        elif self._export.pooling == "max":
            scores = self.per_token(x.cummax(1).values[rows, last])
        else:
            scores = self.per_token(x.cumsum(1)[rows, last] / (last + 1).clamp(min=1)[..., None, None])
        return scores.masked_fill(last[..., None] < 0, torch.nan)

    def _on(self, device: torch.device) -> dict[str, Tensor]:
        if device not in self._weights:
            with torch.inference_mode(False):
                arrays = self._export.tensors.items()
                self._weights[device] = {name: torch.tensor(each).to(device, torch.float32) for name, each in arrays}
        return self._weights[device]

    def _pooled_heads(self, outputs: _Heads) -> Float[Tensor, "batch tokens outputs"]:
        queries, values = outputs[..., :1], outputs[..., 1:]
        if self._export.network == "multimax":
            heads = values.cummax(1).values
        elif self._export.network == "attention":
            heads = _running_means(queries, values)
        else:
            window = self._export.tensors["window"].astype(int).item()
            heads = _window_means(queries, values, window)
            if heads.shape[1] > window:  # A shorter text is one window.
                heads = torch.cat([heads[:, : window - 1], heads[:, window - 1 :].cummax(1).values], 1)
        return heads.sum((2, 3)) + self._on(heads.device)["bias"].sum(0)


def _running_means(queries: _Heads, values: _Heads) -> _Heads:
    """Under the softmax of the queries so far. Sums of logarithms cannot overflow, but need each sign apart."""
    above, below = ((queries + part.clamp(min=1e-30).log()).logcumsumexp(1) for part in (values, -values))
    total = queries.logcumsumexp(1)
    return (above - total).exp() - (below - total).exp()


def _window_means(queries: _Heads, values: _Heads, window: int) -> _Heads:
    """Of the window that ends at each token."""

    def windows(x: Tensor, filler: float) -> Tensor:
        return torch.cat([x.new_full((len(x), window - 1, *x.shape[2:]), filler), x], 1).unfold(1, window, 1)

    return (windows(queries, -torch.inf).softmax(-1) * windows(values, 0)).sum(-1)
