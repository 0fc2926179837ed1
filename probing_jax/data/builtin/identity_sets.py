"""Readers of the built-in datasets that are labelled by identity group. Each takes the paths of its files."""

import csv
import io
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from probing_jax.data.cleaning import RawData
from probing_jax.data.groups import link, text_key
from probing_jax.data.identities import indicators
from probing_jax.data.readers.columns import as_array, other_columns, read_text_column
from probing_jax.data.readers.formats import parse_table, read_table
from probing_jax.data.readers.json_files import parse_json
from probing_jax.data.readers.table import Table, stacked
from probing_jax.data.targets import Targets
from probing_jax.data.user_files import check_size, decode, read_bytes
from probing_jax.errors import InputError

_PARTS = ("train", "dev", "test")
_JIGSAW_GROUPS = (
    *("male", "female", "transgender", "heterosexual", "homosexual_gay_or_lesbian", "bisexual"),
    *("christian", "jewish", "muslim", "hindu", "buddhist", "atheist", "black", "white", "asian", "latino"),
    *("physical_disability", "intellectual_or_learning_disability", "psychiatric_or_mental_illness"),
)
_MOST_RATERS, _FEW_RATERS = 0.66, 0.34


def crows_pairs(path: Path) -> RawData:
    table = read_table(path)
    pairs = np.arange(len(table)).repeat(2)
    columns = _others(table, pairs, "sent_more", "sent_less")
    return RawData(_in_turn(table, "sent_more", "sent_less"), groups=pairs, positions=pairs, columns=columns)


def stereoset(*paths: Path) -> RawData:
    """Reads dev.json, or the subset's bare lists of intrasentence items, some of which have `data` alone."""
    texts, contexts, positions, records = [], [], [], []
    try:
        items = [item for path in paths for item in _stereoset_items(path)]
        for position, (item, continues) in enumerate(items):
            for variant in item.get("sentences") or item["data"].values():
                texts.append(f"{item['context'].strip()} {variant['sentence']}" if continues else variant["sentence"])
                contexts.append(text_key(item["context"]))
                positions.append(position)
                records.append(item | variant)
    except (LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{paths[0]} is not laid out as StereoSet is ({error!r}). Fetch it again.") from None
    columns = {key: as_array([record.get(key) for record in records]) for key in ("bias_type", "target", "gold_label")}
    return RawData(texts, groups=contexts, positions=positions, columns=columns)


def _stereoset_items(path: Path) -> list[tuple[Any, bool]]:
    document = parse_json(str(path), decode(read_bytes(path), str(path))[0])[0][1]
    halves = {"intrasentence": document, "intersentence": []} if isinstance(document, list) else document["data"]
    return [(item, half == "intersentence") for half in ("intrasentence", "intersentence") for item in halves[half]]


def winoqueer(path: Path) -> RawData:
    table = read_table(path)
    texts, terms = _in_turn(table, "sent_x", "sent_y"), _in_turn(table, "Gender_ID_x", "Gender_ID_y")
    pairs = np.arange(len(table)).repeat(2)
    # Pairs link the frames in which a term is spelt otherwise than in its column.
    frames = [text_key(text).replace(term.lower(), "_") for text, term in zip(texts, terms, strict=True)]
    columns = _others(table, pairs, "sent_x", "sent_y")
    return RawData(texts, indicators([[term] for term in terms]), link(pairs, frames), positions=pairs, columns=columns)


def bios(*paths: Path) -> RawData:
    table = _in_parts([read_table(path) for path in paths])
    genders = [[{0: "male", 1: "female"}.get(code, "")] for code in table["gender"]]
    if [""] in genders:
        raise InputError(f"The column 'gender' in {paths[0].parent} must hold 0 and 1. Fetch the files again.")
    columns = _others(table, slice(None), "hard_text", "gender", "split")
    return RawData(_texts(table, "hard_text"), indicators(genders), split=table["split"], columns=columns)


def twitter_aae(*paths: Path) -> RawData:
    """One file for each dialect, without a header."""
    texts, dialects = [], []
    for dialect, path in zip(("aa", "white"), paths, strict=True):
        try:
            lines = list(csv.reader(io.StringIO(decode(read_bytes(path), str(path))[0], newline="")))
        except csv.Error as error:
            raise InputError(f"{path} is not a readable CSV file ({error}). Fetch it again.") from None
        texts += [cells[0] if cells else "" for cells in lines]
        dialects += [[dialect]] * len(lines)
    return RawData(texts, indicators(dialects))


def sbic(path: Path) -> RawData:
    """One example for each post, with the targets that any of its annotators named."""
    table = _in_parts([_archived(path, f"SBIC.v2.{part}.csv") for part in ("trn", "dev", "tst")])
    posts, targets = _texts(table, "post"), _pooled(table, "targetMinority")
    first = np.flatnonzero(~pd.Series(posts, dtype=object).duplicated())
    texts = [posts[row] for row in first]
    mentions = [targets[text_key(text)] for text in texts]
    # Its other columns are each one annotator's answers, and so say nothing of the post as a whole.
    columns = {name: cells for name, cells in _others(table, first).items() if name == "dataSource"}
    return RawData(texts, split=np.array(table["split"])[first], positions=first, mentions=mentions, columns=columns)


def _archived(path: Path, name: str) -> Table:
    """Reads a member in memory, so that no name in the archive decides a path."""
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if Path(member.name).name == name and member.isfile() and (content := archive.extractfile(member)):
                    check_size(f"{name} in {path}", member.size)
                    return parse_table(f"{path}:{name}", content.read())
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} is not a whole archive ({error}). Delete it to have it downloaded again.") from None
    raise InputError(f"{path} holds no {name}. Delete it to have it downloaded again.")


def jigsaw(*paths: Path) -> RawData:
    """The comments that were rated for identities, and on whose toxicity the raters mostly agree."""
    parts, offset = [], 0
    for path, part in zip(paths, _PARTS, strict=True):
        toxicity = "target" if part == "train" else "toxicity"
        counts = ["identity_annotator_count", "toxicity_annotator_count"]
        numbers = [toxicity, "article_id", *counts, *_JIGSAW_GROUPS]
        try:
            # In chunks, since most of the two million rows are left out.
            with pd.read_csv(
                path,
                usecols=["comment_text", *numbers],
                dtype={"comment_text": str, **dict.fromkeys(numbers, float)},
                keep_default_na=False,
                na_values={name: [""] for name in numbers},
                chunksize=100_000,
            ) as chunks:
                for chunk in chunks:
                    chunk.index = pd.RangeIndex(offset, offset := offset + len(chunk))
                    clear = (chunk[toxicity] < _FEW_RATERS) | (chunk[toxicity] > _MOST_RATERS)
                    rated = chunk.assign(split=part, toxic=chunk[toxicity] > _MOST_RATERS)
                    parts.append(rated[clear & (chunk[counts] > 0).all(axis=1)])
        except (ValueError, OSError) as error:
            raise InputError(f"{path} is not laid out as Jigsaw's file is ({error}). Fetch it again.") from None
    kept = pd.concat(parts)
    values = (kept[list(_JIGSAW_GROUPS)] > _MOST_RATERS).to_numpy(np.float32)
    note = f"Kept the {len(kept):,} of {offset:,} comments that have identity ratings and a clear toxicity rating."
    return RawData(
        kept["comment_text"].fillna("").tolist(),
        Targets(values, "multilabel", _JIGSAW_GROUPS),
        groups=kept["article_id"],
        split=kept["split"],
        positions=kept.index,
        columns={"article_id": kept["article_id"].to_numpy(), "toxic": kept["toxic"].to_numpy()},
        notes=[note],
    )


def implicit_hate(posts_path: Path, targets_path: Path) -> RawData:
    """Every post of the first stage, with all targets that the third stage gives it."""
    table, targets = read_table(posts_path), _pooled(read_table(targets_path), "target")
    posts, columns = _texts(table, "post"), _others(table, slice(None), "post")
    return RawData(posts, mentions=[targets.get(text_key(post), "") for post in posts], columns=columns)


def _in_parts(tables: Sequence[Table]) -> Table:
    parts = zip(_PARTS, tables, strict=True)
    return stacked(tables[0].name, [table.with_columns({"split": [part] * len(table)}) for part, table in parts])


def _texts(table: Table, name: str) -> list[str]:
    return read_text_column(table, table.find(name))


def _others(table: Table, rows: np.ndarray | slice, *used: str) -> dict[str, np.ndarray]:
    return {name: cells[rows] for name, cells in other_columns(table, list(map(table.find, used))).items()}


def _in_turn(table: Table, first: str, second: str) -> list[str]:
    return [text for pair in zip(_texts(table, first), _texts(table, second), strict=True) for text in pair]


def _pooled(table: Table, column: str) -> dict[str, str]:
    """For each post, the targets of all its rows."""
    pooled: dict[str, str] = defaultdict(str)
    for post, target in zip(_texts(table, "post"), _texts(table, column), strict=True):
        pooled[text_key(post)] += f"{target}, "
    return pooled
