"""Running a causal model again with edits, computing only what an edit can reach.

An edit at some token and block changes nothing at earlier tokens or earlier blocks. So one ordinary pass is recorded,
and each edit becomes a branch: the tokens from the edited one on, which attend to the recorded keys and values before
them and to each other. Many branches share a row, and the rows of a batch are different edits of those branches.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn

from extract.attention import RowAttention
from extract.kernels import replaced_forward
from extract.language_model import Edit, LanguageModel
from extract.prefix_tree import grow


class Recording:
    """An unedited pass over some sequences. Holds every block's output, keys and values for their distinct prefixes."""

    def __init__(self, model: LanguageModel, sequences: Sequence[Sequence[int]]) -> None:
        self.model = model
        self.tree = tree = grow(sequences)
        self.hidden: list[Tensor] = []  # for each layer, [nodes, width]
        attention, ends = (
            RowAttention(model.hooked, tree.positions, tree.visible(), {}),
            [path[-1] for path in tree.paths],
        )
        with attention.installed():
            self.logits = model.logits(tree.ids, ends, lambda _, x: self.hidden.append(x[0].clone()), tree.positions)[0]
        self.keys = attention.kept


class Branches:
    """A row of branches, each given as a recorded sequence's number and the position it starts at."""

    def __init__(self, recording: Recording, starts: Sequence[tuple[int, int]]) -> None:
        self._recording, tree = recording, recording.tree
        stems = [tree.paths[sequence][:start] for sequence, start in starts]
        branches = [tree.paths[sequence][start:] for sequence, start in starts]
        known = sorted({node for stem in stems for node in stem})
        self._nodes = [node for branch in branches for node in branch]
        self.size = len(self._nodes)
        self._key_sources = [block for block in recording.model.hooked.blocks if _shares_keys(block)]
        bounds = np.cumsum([0, *map(len, branches)]).tolist()
        self.firsts, self._lasts = bounds[:-1], [bound - 1 for bound in bounds[1:]]
        visible = np.zeros((self.size, len(known) + self.size), bool)
        for stem, first, end in zip(stems, bounds, bounds[1:], strict=False):
            visible[first:end, np.searchsorted(known, stem)] = True
            visible[first:end, len(known) + first : len(known) + end] = np.tri(end - first, dtype=bool)
        self._ids, positions = (
            [tree.ids[node] for node in self._nodes],
            [tree.positions[n] for n in known + self._nodes],
        )
        self._positions = positions[len(known) :]
        prefix = {module: (keys[:, :, known], values[:, :, known]) for module, (keys, values) in recording.keys.items()}
        self._attention = RowAttention(recording.model.hooked, positions, visible, prefix)

    def rows_within(self, tokens: int) -> int:
        """How many edits one pass can take. Keys that later blocks reuse would lack the rows added since."""
        return 1 if self._key_sources else max(1, tokens // self.size)

    def unedited(self, layer: int) -> Tensor:
        """A copy of a block's recorded output at the row's tokens, [1, tokens, width]."""
        return self._recording.hidden[layer][self._nodes][None]

    def run(self, first_layer: int, edit: Edit) -> Tensor:
        """Logits after each branch, [batch, branches, vocabulary]. Edits start at `first_layer`, and may add rows."""

        def resume(layer: int, output: Tensor) -> Tensor | None:
            if layer < first_layer:
                return self.unedited(layer) if self._key_sources else None
            return edit(layer, self.unedited(layer) if layer == first_layer else output)

        model = self._recording.model
        # Earlier blocks pass their input on. The model's own loop, final norm and head run as they always do.
        skipped = [block for block in model.hooked.blocks[: first_layer + 1] if block not in self._key_sources]
        with replaced_forward(dict.fromkeys(skipped, _identity)), self._attention.installed():
            return model.logits(self._ids, self._lasts, resume, self._positions)


def _shares_keys(block: nn.Module) -> bool:
    """Whether later blocks attend to this one's keys and values, as in Gemma-3n and Gemma 4."""
    return any(getattr(module, "store_full_length_kv", False) for module in block.modules())


def _identity(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden_states
