"""`dump.json`: what a dump holds, and how it was made."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.activations.extraction import template_warnings
from probing_jax.errors import InputError
from probing_jax.support.manifests import differences, refuse_newer
from probing_jax.support.phrases import listing

FORMAT_VERSION = 2
METADATA_FILE = "dump.json"
UNCACHED = "uncached"  # the revision of a loaded model that was not hashed
_IDENTITY = ("model", "revision", "weights", "origin")
_PROMPT_SETTINGS = ("template", "chat", "chat_options", "skip_first", "skip_special")
# In a reading only where they are set, so that stored readings still match.
_LATER_SETTINGS = ("spans", "role", "last_turn", "skip_thinking", "truncate", "quantize", "untrained", "modules", "sae")


class DamagedDumpError(InputError):
    """A dump that extracting again would mend."""


@dataclass(frozen=True)
class Metadata:
    """What a dump holds and how it was made. A field with a default can be added without a new format version."""

    key: str  # hash of the model, the texts and the settings
    model: str
    revision: str  # a hub model's commit, or the hash of a folder's files
    site: str
    pooling: str
    layers: Sequence[int]  # those in the file
    depth: int  # of the model
    examples: int  # those in the file
    width: int  # of one head, where there are heads
    dtype: str  # what the model computed in
    settings: dict[str, Any]
    max_length: int  # the limit in force: tokens, or bytes for an embedding API
    pooled_token: str | None = None  # in the first example, where one token is read
    truncated: int = 0
    untrimmed: int = 0  # texts whose pooled last token is their trailing white space
    method: str = ""  # packed, sorted, single or api
    weights: str | None = None  # hash of a sample of them, the same for a named model and for that model loaded
    origin: str | None = None  # None for a named model, and a string for a loaded one
    notes: Sequence[str] = ()  # warnings that only the model could give
    storage: str = "float32"
    heads: int | None = None
    tokens: int | None = None  # the rows of a ragged dump
    lost: Sequence[int] = ()  # examples that were asked for, but whose span or role could not be read
    lacking: Sequence[int] = ()  # blocks that have no such site
    chat_date: str | None = None  # what a chat template that prints today's date was told
    dtype_was_auto: bool = False
    reconstructed: Sequence[float] = ()  # of site sae: for each layer, the share of variance in a sample of tokens
    # Sets of examples, numbered among all that were asked for, whose whole texts reached the model as the same tokens.
    # None in an older dump, which did not record them.
    same_input: Sequence[Sequence[int]] | None = None
    unit: str = "text"  # or image, or clip
    widths: Sequence[int] | None = None  # each layer's own, where some are narrower and are padded with zeros

    @property
    def shape(self) -> tuple[int, ...]:
        heads = () if self.heads is None else (self.heads,)
        return len(self.layers), *heads, self.examples if self.tokens is None else self.tokens, self.width

    @property
    def stored_dtype(self) -> np.dtype:
        """ml_dtypes is slow to import, and most runs of a model have no use for it."""
        return np.dtype("<f4" if self.storage == "float32" else import_module("ml_dtypes").bfloat16)

    @property
    def stored_bytes(self) -> int:
        return math.prod(self.shape) * self.stored_dtype.itemsize

    @property
    def reading(self) -> dict[str, Any]:
        """What a vector means: a probe that was fitted under one reading gives wrong scores under another."""
        prompt = {name: self.settings.get(name) for name in _PROMPT_SETTINGS}
        later = {name: self.settings[name] for name in _LATER_SETTINGS if name in self.settings}
        return {name: getattr(self, name) for name in (*_IDENTITY, "site", "pooling")} | prompt | later

    @property
    def warnings(self) -> list[str]:
        found = [*self.notes, *template_warnings(self.settings.get("template", ""))]
        if self.lost:
            found.append(
                f"{len(self.lost)} of {self.examples + len(self.lost)} examples are left out (rows "
                f"{listing(self.lost)}), since their {'role' if 'role' in self.settings else 'span'} was lost when the "
                f"text was truncated to {self.max_length} tokens, or holds no token. Raise max_length (--max_length), "
                "or change truncate (--truncate). The dump's `kept` lists the others."
            )
        if self.truncated:
            limit = "bytes, the API's limit" if self.method == "api" else "tokens (max_length, or the model's limit)"
            found.append(
                f"{self.truncated} of {self.examples} {self.unit}s were truncated to {self.max_length} {limit}."
            )
        if self.untrimmed:
            found.append(
                f"{self.untrimmed} of {self.examples} texts end in whitespace, which can be the pooled last "
                "token. Leave trim (--trim) on to remove it."
            )
        return found

    def differences_from(self, reading: Mapping[str, Any]) -> list[str]:
        """How this reading differs from an earlier one, in phrases. Refuses another autoencoder's latents."""
        was, now = reading.get("sae") or {}, self.settings.get("sae") or {}
        if bool(was) != bool(now) or any(was[layer] != now[layer] for layer in was.keys() & now.keys()):
            found = (
                "the latents of another sparse autoencoder" if was and now else "latents" if now else "raw activations"
            )
            raise InputError(
                f"These are {found}, whose features are not those that the probe reads. Extract with the sae (--sae) "
                "that it is fitted with, if any."
            )
        ignored = dict.fromkeys((*_IDENTITY, "sae"))
        return _model_differences(reading, self.reading) + differences({**reading, **ignored}, self.reading | ignored)

    def to_bytes(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode()

    @classmethod
    def read(cls, folder: Path) -> "Metadata":
        try:
            fields = json.loads((folder / METADATA_FILE).read_bytes())
            refuse_newer(folder / METADATA_FILE, fields.pop("format_version"), FORMAT_VERSION)
            return cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedDumpError(f"The dump in {folder} has no readable {METADATA_FILE} ({error}).") from None


def _model_differences(one: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    """Compares the `_IDENTITY` of two dumps. One model may go by two names, or be named once and loaded once."""
    if one["revision"] == other["revision"] != UNCACHED:
        return []
    are_named = all(each.get("origin") is None and each["revision"] != UNCACHED for each in (one, other))
    if are_named and len(one["revision"]) == len(other["revision"]):  # two commits, or two hashes of folders
        telling = "revision"
    else:
        telling = "weights" if one.get("weights") and other.get("weights") else "model"
    was, now = one[telling], other[telling]
    if was == now:
        return []
    return differences({"model": one["model"], telling: was}, {"model": other["model"], telling: now})
