"""An export as a PyTorch module."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from probing_jax.models.export import SEQUENCES, Export

_Heads = Float[Tensor, "batch tokens networks heads outputs"]


class TorchProbe(nn.Module):
    def __init__(self, export: Export) -> None:
        super().__init__()
        self._export = export
        for name, array in export.tensors.items():
            self.register_buffer(name.replace(".", "_"), torch.from_numpy(array))

    def outputs(self, x: Float[Tensor, "batch tokens width"]) -> Tensor:
        """Of each token alone: its logits; or for a sequence probe its query and values, for each network and head."""
        w = dict(self.to(x.device).named_buffers())
        if self._export.own:
            return x.new_tensor(self._export.own(x.flatten(0, 1).cpu().numpy())).unflatten(0, x.shape[:2])
        with torch.autocast(x.device.type, enabled=False):
            if self._export.network == "linear":
                return x @ w["weight"].T + w["bias"]
            if self._export.network not in SEQUENCES:
                return (x @ w["0_weight"].T + w["0_bias"]).relu() @ w["2_weight"].T + w["2_bias"]
            x = (x[:, :, None] - w["mean"]) * w["inverse"]
            x = x * (w["far"] / x.square().mean(-1, keepdim=True).sqrt()).clamp(max=1)
            units = (torch.einsum("btnw,nwu->btnu", x, w["kernel"]) + w["hidden_bias"]).relu()
            return torch.einsum("btnu,nuho->btnho", units, torch.cat([w["queries"][..., None], w["values"]], -1))

    def pooled(self, outputs: _Heads, real: Bool[Tensor, "batch tokens"]) -> Float[Tensor, "batch tokens outputs"]:
        """A sequence probe's logit of the text up to each token."""
        real, window = real[..., None, None, None], int(self.get_buffer("window"))
        queries, values = outputs[..., :1].masked_fill(~real, -torch.inf), outputs[..., 1:]
        if self._export.network == "multimax":
            heads = values.masked_fill(~real, -torch.inf).cummax(1).values
        elif self._export.network == "attention":
            heads = _running_means(queries, values.masked_fill(~real, 0))
        else:
            means = _window_means(queries, values.masked_fill(~real, 0), window)
            is_whole = real.cumsum(1) >= window  # a shorter text is one window
            heads = means.masked_fill(~is_whole | ~real, -torch.inf).cummax(1).values.where(is_whole, means)
        return heads.sum((2, 3)) + self.get_buffer("bias").sum(0)


def _running_means(queries: _Heads, values: _Heads) -> _Heads:
    """Under the softmax of the queries so far. Sums of logarithms cannot overflow, but need each sign apart."""
    above, below = ((queries + part.relu().log()).logcumsumexp(1) for part in (values, -values))
    total = queries.logcumsumexp(1)
    return (above - total).exp() - (below - total).exp()


def _window_means(queries: _Heads, values: _Heads, window: int) -> _Heads:
    """Of the window that ends at each token."""

    def windows(x: Tensor, filler: float) -> Tensor:
        return torch.cat([x.new_full((len(x), window - 1, *x.shape[2:]), filler), x], 1).unfold(1, window, 1)

    return (windows(queries, -torch.inf).softmax(-1) * windows(values, 0)).sum(-1)
