"""Which blocks multiply in bfloat16 under dtype "mixed"."""

from typing import Any

import torch
from torch import Tensor, nn

from extract.hooked_model import HookedModel
from extract.kernels import bfloat16_products

# Fixed, so that the choice follows from the model alone, and a text's vector does not depend on its dataset.
_TEXTS = ("I like this film.", "She said that they were all wrong.", "Nobody should have to wait so long.")
_MOST_ERROR = 0.01  # of a last token's vector, over its norm; where nothing cancels it is about half that


def mixed_blocks(hooked: HookedModel, tokenizer: Any) -> nn.ModuleList:
    """All but the leading ones, which stay in float32 as far as rounding does harm.

    The first always does: texts that end alike differ so little there that rounding costs AUROC. And some models write
    huge values that a later block takes away again, which leaves their rounding behind.
    """
    ids = [torch.tensor([each], device=hooked.device) for each in tokenizer(list(_TEXTS))["input_ids"]]
    exact, first = _last_tokens(hooked, ids), 1
    while blocks := nn.ModuleList(block for block in hooked.blocks[first:] if block not in hooked.blocks[:first]):
        with bfloat16_products(blocks):
            errors = (_last_tokens(hooked, ids) - exact).norm(dim=-1) / exact.norm(dim=-1)
        typical = errors.median(0).values
        if typical.max() <= _MOST_ERROR:
            break
        first = max(first, int(typical.argmax())) + 1
    return blocks


def _last_tokens(hooked: HookedModel, texts: list[Tensor]) -> Tensor:
    """[texts, layers, width]."""
    states: list[Tensor] = []
    for ids in texts:
        with hooked.after_blocks(lambda _, state: states.append(state.flatten(0, -2)[-1].to("cpu", copy=True))):
            hooked.stack(input_ids=ids)
    return torch.stack(states).unflatten(0, (len(texts), -1))
