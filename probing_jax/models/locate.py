"""Finding a model's files, and the revision that stands for their content in cache keys."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from probing_jax.activations.cache import API_PREFIX
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath, cache_root, write_atomically
from probing_jax.support.manifests import digest

_MODEL_FILES = ("*.json", "*.safetensors", "pytorch_model*.bin", "*.model", "*.txt", "*.jinja", "*.py", "*.tiktoken")
_REMEMBER_HASH_ABOVE = 16 << 20


@dataclass(frozen=True)
class Location:
    """Where a model's config.json is. `commit` is set for a hub model, whose weights may not be here yet."""

    folder: Path
    commit: str | None = None

    def weights(self) -> list[Path]:
        """The weight files, if all of them are on this machine."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            files, index = [self.folder / name], self.folder / f"{name}.index.json"
            if index.exists():
                with suppress(ValueError, KeyError):
                    files = [self.folder / part for part in set(json.loads(index.read_bytes())["weight_map"].values())]
            if all(file.exists() for file in files):
                return files
        return []


def locate(model: str, revision: str | None = None) -> Location:
    """Finds a folder or a hub model. The hub is asked, for config.json alone, only about a model that is not here."""
    folder = Path(os.path.expanduser(model))
    if os.path.isfile(folder / "config.json"):
        return Location(folder.absolute())
    if os.path.exists(folder) or model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise InputError(
            f"The model {model!r} is not a folder with a config.json. Give a folder written by save_pretrained, "
            "or a hub name such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
        )
    import huggingface_hub  # slow to import

    try:
        config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
        if not isinstance(config, str):
            config = huggingface_hub.hf_hub_download(model, "config.json", revision=revision)
    except Exception as error:
        raise explain_load_failure(model, error) from None
    snapshot = Path(config).parent
    return Location(snapshot, snapshot.name)


def explain_load_failure(model: str, error: BaseException) -> InputError:
    """Says what to do about an error from the hub or from transformers, which wraps the hub's."""
    from huggingface_hub import errors

    sign_in = "sign in with `hf auth login` or set HF_TOKEN"
    unknown = f"is neither a folder nor on the Hugging Face hub. Check its spelling; if it is private, {sign_in}."
    advice: dict[type[Exception], str] = {
        errors.GatedRepoError: f"is gated. Accept its terms at https://huggingface.co/{model}, then {sign_in}.",
        errors.RevisionNotFoundError: "has no such revision (--revision). Give one of its branches, tags or commits.",
        errors.RepositoryNotFoundError: unknown,
        errors.HFValidationError: unknown,
        errors.RemoteEntryNotFoundError: f"has no transformers files on the hub, or {unknown}",
        errors.LocalEntryNotFoundError: (
            "is not on this machine, and the Hugging Face hub did not supply it. Check its spelling, the connection "
            f"and HF_HUB_OFFLINE; if it is gated or private, {sign_in}. A folder that holds the model works too."
        ),
    }
    cause: BaseException | None = error
    while cause is not None:
        for kind, text in advice.items():
            if isinstance(cause, kind):
                return InputError(f"The model {model!r} {text}")
        cause = cause.__cause__
    if "trust_remote_code" in str(error):
        return InputError(
            f"The model {model!r} comes with Python code of its own, which has not been run. Read that code, and if "
            "you trust it, set trust_remote_code (--trust_remote_code)."
        )
    return InputError(
        f"Cannot load the model {model!r}: {str(error).strip().partition(chr(10))[0]} ({type(error).__name__}). "
        "Check that its files are whole, and that the installed transformers knows its architecture."
    )


def api_base_url(settings: Extraction) -> str:
    return (settings.api_base_url or os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1").rstrip("/")


def model_revision(model: str, settings: Extraction, cache_dir: StrPath | None) -> str:
    """A string that changes whenever the model does: a hub commit, or a hash of a folder's files."""
    if model.startswith(API_PREFIX):
        return digest([model, api_base_url(settings)])
    location = locate(model, settings.revision)
    if location.commit:
        return location.commit
    files = {file for pattern in _MODEL_FILES for file in location.folder.glob(pattern) if file.is_file()}
    return digest({file.name: _file_hash(file, cache_root(cache_dir) / "hashes") for file in files})


def _file_hash(file: Path, memory: Path) -> str:
    # Weights take minutes to hash, so the hash is remembered until the file is touched. No program can set ctime back.
    stat = file.stat()
    note = memory / digest([str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])[:32]
    with suppress(OSError):
        return note.read_text()
    with file.open("rb") as stream:
        value = hashlib.file_digest(stream, "sha256").hexdigest()
    if stat.st_size > _REMEMBER_HASH_ABOVE:
        with suppress(InputError):
            write_atomically(note, value.encode(), "cache_dir")
    return value
