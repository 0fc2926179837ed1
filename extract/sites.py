"""Where within a block each site is read. To teach a family its sites, add its module names here."""

import inspect
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from probing_jax.activations.extraction import DERIVED_SITES, END_SITES, MODULE_SITE
from probing_jax.errors import InputError
from probing_jax.support.phrases import listing, suggest

BETWEEN_BLOCKS = ("residual", *END_SITES, *DERIVED_SITES)  # which no module within a block gives

# For each site, patterns of a module's path in order of preference.
# A sublayer's output is taken before it joins the residual stream. The families named add and normalise inside the
# module called attention or feed-forward, or have no such module.
_OUTPUTS = {
    "attention": (
        r"attention\.output\.dense",  # BERT, RoBERTa, DeBERTa
        r"albert_layers\.0\.attention\.dense",
        r"rel_attn\.dropout",  # XLNet
        r"self_attention\.dense",  # BLOOM
        r"layer\.0\.dropout",  # T5
        r"(self_|linear_)?(attn|attention)",
    ),
    "mlp": (
        r"output\.dense",
        r"albert_layers\.0\.ffn_output",
        r"ff\.layer_2",
        r"mlp\.dense_4h_to_h",
        r"layer\.1\.dropout",
        r"fc2",  # OPT
        r"mlp|ffn|feed_forward|(block_sparse_)?moe",
    ),
}
# These two are what enters the last projection of their sublayer.
_INPUTS = {
    "heads": r"(?i)(.+\.)?(self_?)?(attn|attention)\.(o_proj|out_proj|c_proj|out_lin|(output\.)?dense|wo|o)",
    "neurons": r"(?i)(mlp|ffn?|feed_forward)\.(down_proj|c_proj|dense_4h_to_h|fc2|fc_out|lin2|layer_2|w2|wo)"
    r"|feed_forward\.output_dense"  # wav2vec2
    r"|fc2|output\.dense|albert_layers\.0\.ffn_output|layer\.1\.DenseReluDense\.wo",
}
# A block of Nemotron-H has one sublayer, called mixer. The end of its class's name gives its usual name.
_MIXERS = {"Attention": "self_attn", "MLP": "mlp", "MoE": "mlp"}
_WHY_ABSENT = {
    "heads": "Site heads needs attention whose output projection is a module.",
    "neurons": "Site neurons needs a dense MLP; for a mixture of experts, use site router or mlp.",
    "router": "Site router needs a mixture of experts.",
}


@dataclass(frozen=True)
class Tap:
    """A module's input, or its output, of which a tuple's item `index` counts."""

    module: nn.Module
    is_input: bool = False
    index: int = 0

    def tensor(self, args: tuple[Any, ...], output: Any) -> Tensor:
        """Picks it from what a forward hook is given."""
        found = args[0] if self.is_input else output[self.index] if isinstance(output, tuple | list) else output
        if not isinstance(found, Tensor):
            raise InputError(f"{type(self.module).__name__} gives {type(found).__name__}, not a tensor. Name another.")
        return found


def find_tap(stack: nn.Module, block: nn.Module, site: str) -> Tap | None:
    """Where a site is read in one block of a text stack, if the block has it."""
    modules = dict(block.named_modules(remove_duplicate=False))
    if mixer := _MIXERS.get(re.sub(r".*(Attention|MLP|MoE)$", r"\1", type(modules.get("mixer")).__name__)):
        modules |= {path.replace("mixer", mixer, 1): module for path, module in modules.items()}
    if site == "router":
        return _router(stack, modules)
    if site in _INPUTS:
        return next((Tap(m, is_input=True) for path, m in modules.items() if re.fullmatch(_INPUTS[site], path)), None)
    if site in _OUTPUTS:
        found = (m for pattern in _OUTPUTS[site] for path, m in modules.items() if re.fullmatch(pattern, path))
        # A module that is handed the residual stream returns the sum, not its own part.
        return next((Tap(m) for m in found if "residual" not in inspect.signature(m.forward).parameters), None)
    return Tap(modules[path]) if (path := site.removeprefix(MODULE_SITE)) in modules else None


def check_sites(stack: nn.Module, sites: Iterable[str]) -> None:
    """Refuses a site that no block has. Needs no weights, and so takes any member of a list for a block."""
    blocks = [block for each in stack.modules() if isinstance(each, nn.ModuleList | nn.Sequential) for block in each]
    for site in sites:
        if blocks and site not in BETWEEN_BLOCKS and not any(find_tap(stack, block, site) for block in blocks):
            raise absent(site, blocks[0], f"the blocks of {type(stack).__name__}")


def absent(site: str, block: nn.Module, where: str) -> InputError:
    paths = [path for path, _ in block.named_modules() if path]
    if site.startswith(MODULE_SITE):
        path = site.removeprefix(MODULE_SITE)
        what, advice = f"module {path!r}", f"Give a path within the block.{suggest(path, paths)}"
    else:
        what = f"{site} sublayer" if site in _OUTPUTS else site
        advice = f"{_WHY_ABSENT.get(site, '')} Choose other layers or another site, such as residual or module:PATH."
    return InputError(f"Cannot find the {what} in {where}, with the modules {listing(paths, 24)}. {advice.strip()}")


def _router(stack: nn.Module, modules: Mapping[str, nn.Module]) -> Tap | None:
    """What transformers returns as `router_logits`, or else the linear gate beside the experts."""
    recorder: Any = getattr(stack, "can_record_outputs", {}).get("router_logits")
    for path, module in modules.items():
        parent, _, name = path.rpartition(".")
        if isinstance(module, getattr(recorder, "target_class", None) or ()) and (recorder.layer_name or "") in path:
            return Tap(module, index=recorder.index)
        if name in ("gate", "router") and isinstance(module, nn.Linear) and f"{parent}.experts" in modules:
            return Tap(module)
    return None
