"""Several datasets as one, as when a probe is trained on statements together with their negations."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from probing_jax.data.dataset import RELATIONS, UNLABELLED, Dataset, make_dataset
from probing_jax.data.groups import link
from probing_jax.data.targets import Targets, only_order_pairs
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

SOURCE = "source"


def join(name: str, datasets: Mapping[str, Dataset]) -> Dataset:
    """The examples of each dataset in turn, with its name in the column "source", by which scores are sliced.

    Groups of one name are one group, so a city's statements in `cities` and in `neg_cities` share a fold.
    """
    parts = list(datasets.values())
    if len({part.spans is None for part in parts}) > 1:
        raise InputError(f"Cannot join {name}: some of its datasets have spans or words, and others whole texts.")
    if len({part.unit for part in parts}) > 1 and any(part.media is not None for part in parts):
        raise InputError(f"Cannot join {name}: it would mix {' and '.join(f'{part.unit}s' for part in parts)}.")
    if len({part.second_spans is None for part in parts}) > 1:
        raise InputError(f"Cannot join {name}: only some of its datasets have two spans.")
    owner = np.repeat(np.arange(len(parts)), list(map(len, parts)))

    def each(field: str) -> np.ndarray:
        return _in_turn(parts, [getattr(part, field) for part in parts])

    def apart(field: str) -> np.ndarray:
        """Ids that no two datasets share."""
        return each(field) * len(parts) + owner

    def all_have(field: str) -> bool:
        return all(getattr(part, field) is not None for part in parts)

    cells = {key: _in_turn(parts, [part.columns.get(key) for part in parts], "") for p in parts for key in p.columns}
    columns = {f"own_{key}" if key == SOURCE else key: values for key, values in cells.items()}
    firsts = np.cumsum([0, *(part.rows.max() + 1 for part in parts)])
    data = make_dataset(
        name,
        [text for part in parts for text in part.texts] if all(part.texts for part in parts) else [],
        _targets(name, parts),
        groups=link(apart("groups"), each("group_names")),
        split=each("split") if all_have("split") else None,
        rows=each("rows") + firsts[owner],
        warnings=[text for part in parts for text in part.warnings],
        spans=each("spans") if all_have("spans") else None,
        pairs=apart("pairs") if all_have("pairs") else None,
        columns={SOURCE: np.array(list(datasets), dtype=object)[owner], **columns},
        sides=parts[0].sides if len({part.sides for part in parts}) == 1 else None,
        token_ids=each("token_ids") if any(part.token_ids is not None for part in parts) else None,
        files=each("files") if all_have("files") else None,
        media=each("media") if all_have("media") else None,
    )
    data = replace(data, **{field: each(field) for field in RELATIONS if all_have(field)})  # type: ignore[arg-type]
    shared = int((pd.Series(owner).groupby(data.groups).nunique() > 1).sum())
    notes = [f"{source}: {' '.join(part.notes)}" for source, part in datasets.items() if part.notes]
    notes.append(f"Joined, they have {shared:,} groups with examples from several datasets, and each shares a fold.")
    if data.split is None and any(part.split is not None for part in parts):
        notes.append("There is no official split, since not all of them have one.")
    # Where some dataset gives no groups, the leak guard must still look for near-copies.
    grouped = all(part.grouped for part in parts)
    return replace(data, notes=tuple(notes), grouped=grouped, group_names=each("group_names"), slices=(SOURCE,))


def _in_turn(parts: Sequence[Dataset], columns: Sequence[np.ndarray | None], missing: object = None) -> np.ndarray:
    filled = [
        np.full(len(part), missing, object) if own is None else own for part, own in zip(parts, columns, strict=True)
    ]
    return np.concatenate(filled, dtype=None if len({own.dtype.kind for own in filled}) == 1 else object)


def _targets(name: str, parts: Sequence[Dataset]) -> Targets | None:
    """Classes and labels are matched by name. One binary label, or one number, may be called otherwise in each."""
    first = parts[0]
    if any(part.task == UNLABELLED for part in parts):
        return None
    negative, positive = ({p.classes[i].casefold() for p in parts if p.task == "binary"} for i in (0, 1))
    if len({part.task for part in parts}) > 1 or negative & positive:
        kinds = "; ".join(f"{p.name} is {p.task} ({', '.join((p.classes or p.label_names)[:6])})" for p in parts)
        raise InputError(
            f"Cannot join {name}: {kinds}. Give them one task (--task), and the same positive class (--positive)."
        )
    for a, b in itertools.combinations(parts, 2) if first.task == "binary" else ():
        if only_order_pairs(a.classes, b.classes):
            raise InputError(
                f"Cannot join {name}: nothing says which of {listed(a.classes)} in {a.name} stands for "
                f"{b.classes[1]!r} in {b.name}. Write the labels alike, or as yes and no."
            )
    if first.task == "tree":
        return replace(first.targets, values=np.concatenate([part.labels for part in parts])[:, None])
    if first.task == "multiclass":
        classes = tuple(dict.fromkeys(each for part in parts for each in part.classes))
        codes = [pd.Series(p.targets.values[:, 0]).map(dict(enumerate(map(classes.index, p.classes)))) for p in parts]
        return Targets(np.concatenate(codes).astype(np.float32)[:, None], first.task, first.label_names, classes)
    if first.task != "multilabel" and all(len(part.label_names) == 1 for part in parts):
        return replace(first.targets, values=np.concatenate([part.targets.values for part in parts]))
    if len({len(part.label_names) for part in parts if part.label_names[0] == "label_0"}) > 1:
        raise InputError(f"The labels of {name} have no names, and differ in number. Give them as DataFrames.")
    frame = pd.concat([pd.DataFrame(part.targets.values, columns=list(part.label_names)) for part in parts])
    return Targets(frame.to_numpy(), first.task, tuple(frame.columns))
