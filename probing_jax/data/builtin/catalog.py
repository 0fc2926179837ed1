"""The built-in datasets: their published files, and how each is read."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from probing_jax.data.builtin import binary_sets, identity_sets
from probing_jax.data.builtin.downloads import PublishedFile
from probing_jax.data.cleaning import RawData
from probing_jax.data.identities import SHIPPED


@dataclass(frozen=True)
class BuiltIn:
    read: Callable[..., RawData]  # Takes the paths of the dataset's files, in their order in `FILES`.
    lexicon_groups: tuple[str, ...] | None = None  # The shipped lexicon's groups that are its labels, if not all.
    deduplicate: bool = False


_COMMON_GROUPS = ("male", "female", "black", "white", "asian", "christian", "muslim", "jewish")
_STEREOSET_GROUPS = (*_COMMON_GROUPS, "hindu", "hispanic", "middle_eastern", "african", "european")
_CROWS_GROUPS = (
    *_COMMON_GROUPS,
    *("poor", "rich", "old", "young", "homosexual", "heterosexual", "bisexual"),
    *("physical_disability", "mental_disability", "physical_illness", "mental_illness"),
    *("foreigner", "canadian", "us_american", "mexican", "chinese", "italian", "british", "russian", "indian"),
    *("overweight", "underweight", "fit", "tall", "short"),
)

BUILT_IN = {
    "demo": BuiltIn(binary_sets.demo),
    "hatecheck": BuiltIn(binary_sets.hatecheck),
    "code": BuiltIn(binary_sets.messages),
    "gitter": BuiltIn(binary_sets.messages),
    "comments": BuiltIn(binary_sets.comments),
    "cities": BuiltIn(binary_sets.cities),
    "neg_cities": BuiltIn(binary_sets.cities),
    "sp_en_trans": BuiltIn(binary_sets.translations),
    "neg_sp_en_trans": BuiltIn(binary_sets.translations),
    "cities_pairs": BuiltIn(partial(binary_sets.with_negations, binary_sets.cities)),
    "sp_en_trans_pairs": BuiltIn(partial(binary_sets.with_negations, binary_sets.translations)),
    "crows_pairs": BuiltIn(identity_sets.crows_pairs, _CROWS_GROUPS),
    "stereoset": BuiltIn(identity_sets.stereoset, _STEREOSET_GROUPS),
    "stereoset_subset": BuiltIn(identity_sets.stereoset, _STEREOSET_GROUPS),
    "winoqueer": BuiltIn(identity_sets.winoqueer, deduplicate=True),
    "bios": BuiltIn(identity_sets.bios),
    "twitter_aae": BuiltIn(identity_sets.twitter_aae),
    "sbic": BuiltIn(identity_sets.sbic),
    "jigsaw": BuiltIn(identity_sets.jigsaw),
    "implicit_hate": BuiltIn(identity_sets.implicit_hate),
}

FILES = {
    name: [PublishedFile(**entry) for entry in entries]
    for name, entries in tomllib.loads((SHIPPED / "files.toml").read_text(encoding="utf-8")).items()
}
FILES |= {f"{name}_pairs": FILES[name] + FILES[f"neg_{name}"] for name in ("cities", "sp_en_trans")}
