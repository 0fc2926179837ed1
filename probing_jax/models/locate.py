"""Finding a model's files, and the revision that stands for their content in cache keys."""

import hashlib
import importlib.util
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from probing_jax.activations.cache import remembered
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.support.files import StrPath
from probing_jax.support.manifests import digest

CONFIG_FILE, ADAPTER_FILE = "config.json", "adapter_config.json"
_MODEL_FILES = (
    *("*.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "*.py"),
    *("*.model", "*.spm", "*.codes", "*.txt", "*.tiktoken", "*.jinja", "additional_chat_templates/*"),
)
_REMEMBER_HASH_ABOVE = 16 << 20
_FLOAT_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}  # by safetensors' names


@dataclass(frozen=True)
class Location:
    """Where a model's or an adapter's config is. `commit` is set on the hub, whose weights may not be here yet."""

    name: str
    folder: Path
    commit: str | None = None
    adapts: "Location | None" = None

    @property
    def source(self) -> str:
        """What `from_pretrained` takes."""
        return self.name if self.commit else str(self.folder)

    @property
    def base(self) -> "Location":
        """Where the config and the whole weights are."""
        return self.adapts or self

    @property
    def of_tokenizer(self) -> "Location":
        return self if (self.folder / "tokenizer_config.json").exists() else self.base

    @property
    def of_modules(self) -> "Location":
        """Where sentence-transformers' files would be."""
        return self if (self.folder / "modules.json").exists() else self.base

    def config(self) -> dict[str, Any]:
        config = read_json(self.base.folder / CONFIG_FILE)
        return config | self.replicated(config.get("layer_types"))

    def replicated(self, layer_types: Sequence[str] | None) -> dict[str, Any]:
        """The fields of the config that change where an adapter repeats or drops blocks (`layer_replication`)."""
        ranges = read_json(self.folder / ADAPTER_FILE).get("layer_replication") if self.adapts else None
        if not (blocks := [block for start, end in ranges or () for block in range(start, end)]):
            return {}
        kinds = {"layer_types": [layer_types[block] for block in blocks]} if layer_types else {}
        return {"num_hidden_layers": len(blocks), **kinds}

    def stored_dtype(self) -> str:
        """As transformers finds it: in the config, or else in the weights. Before their download, by other signs."""
        config = self.config()
        if found := _stated_dtype(config) or _first_float_dtype(self.base.weights()):
            return found
        is_mxfp4 = self.quantizer() == "mxfp4"  # whose other weights are always bfloat16
        return _stated_dtype(config.get("text_config") or {}) or ("bfloat16" if is_mxfp4 else "float32")

    def quantizer(self) -> str | None:
        """The method of a quantised checkpoint."""
        stored = self.config().get("quantization_config")
        return stored.get("quant_method", "bitsandbytes") if stored else None

    def stored_bits(self) -> int | None:
        """Of a quantised checkpoint's weights, erring on the large side: without its kernel, MXFP4 is unpacked."""
        if self.quantizer() in (None, "mxfp4"):
            return None
        stored = self.config()["quantization_config"]
        return 4 if stored.get("load_in_4bit") else stored.get("bits", 8)

    def weights(self) -> list[Path]:
        """The weight files, if all of them are on this machine."""
        for name in ("model.safetensors", "pytorch_model.bin"):
            files, index = [self.folder / name], self.folder / f"{name}.index.json"
            if index.exists():
                files = [self.folder / part for part in set(read_json(index).get("weight_map", {}).values())]
            if all(file.exists() for file in files):
                return files
        return []

    def revision(self, cache_dir: StrPath | None) -> str:
        """A string that changes whenever the model does: a hub commit, or a hash of a folder's files."""
        files = () if self.commit else (f for pattern in _MODEL_FILES for f in self.folder.glob(pattern) if f.is_file())
        own = self.commit or digest({str(file.relative_to(self.folder)): file_hash(file, cache_dir) for file in files})
        return digest([own, self.adapts.revision(cache_dir)]) if self.adapts else own


def file_hash(file: Path, cache_dir: StrPath | None) -> str:
    """Weights take minutes to hash, so theirs is remembered until they are touched. No program can set ctime back."""

    def read() -> str:
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    stat = file.stat()
    key = [str(file.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    return remembered(cache_dir, "hashes", key, read) if stat.st_size > _REMEMBER_HASH_ABOVE else read()


def _stated_dtype(config: dict[str, Any]) -> str | None:
    stated = config.get("dtype") or config.get("torch_dtype")
    return stated.get("") if isinstance(stated, dict) else stated


def _first_float_dtype(files: Sequence[Path]) -> str | None:
    from safetensors import SafetensorError, safe_open

    if not files or files[0].suffix != ".safetensors":
        return None
    with suppress(SafetensorError, OSError), safe_open(min(files), "np") as weights:  # `check_loadable` reports damage
        kinds = (weights.get_slice(name).get_dtype() for name in weights.keys())  # noqa: SIM118
        return next((_FLOAT_DTYPES[kind] for kind in kinds if kind in _FLOAT_DTYPES), None)
    return None


def read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{file} is not a model's config ({error}). Save or download the model again.") from None


def find_here(model: str, revision: str | None = None) -> Location | None:
    """A folder or a hub model whose config is on this machine, without the model that it may adapt."""
    folder = Path(os.path.expanduser(model)).absolute()
    if model and any(os.path.isfile(folder / name) for name in (CONFIG_FILE, ADAPTER_FILE)):
        return Location(model, folder)
    if _is_path(model):
        return None
    import huggingface_hub.errors  # slow to import

    for name in (CONFIG_FILE, ADAPTER_FILE):
        with suppress(huggingface_hub.errors.HFValidationError):
            if isinstance(file := huggingface_hub.try_to_load_from_cache(model, name, revision=revision), str):
                return Location(model, Path(file).parent, Path(file).parent.name)
    return None


def locate(model: str, revision: str | None = None) -> Location:
    """Finds a model or an adapter. The hub is asked, for configs alone, only about one that is not here."""
    found = find_here(model, revision) or _from_hub(model, revision)
    if not (found.folder / ADAPTER_FILE).exists():
        return found
    if not found.commit and (found.folder / CONFIG_FILE).exists() and found.weights():
        return replace(found, adapts=found)
    about = read_json(found.folder / ADAPTER_FILE)
    name, revision = str(about.get("base_model_name_or_path") or ""), about.get("revision")
    try:
        return replace(found, adapts=find_here(name, revision) or _from_hub(name, revision))
    except InputError as error:
        raise InputError(f"{model} is an adapter, whose {ADAPTER_FILE} must name its base model. {error}") from None


def check_loadable(location: Location, settings: Extraction) -> None:
    """Refuses weights that are absent or cut short, quantising twice, and what needs a package that is missing."""
    from safetensors import SafetensorError, safe_open

    name, base, stored = location.name, location.base, location.quantizer()
    if location.adapts and not importlib.util.find_spec("peft"):
        raise InputError(f"{name} holds an adapter, such as LoRA, which needs peft: pip install '.[peft]'.")
    if stored and settings.quantize:
        raise InputError(f"{name} is quantised already, and loads as it is. Remove quantize (--quantize).")
    if (settings.quantize or stored == "bitsandbytes") and not importlib.util.find_spec("bitsandbytes"):
        what = "quantize (--quantize)" if settings.quantize else f"The quantised checkpoint {name}"
        raise InputError(f"{what} needs bitsandbytes, which the quantize extra installs: pip install '.[quantize]'.")
    if settings.untrained is not None:
        return
    if not base.weights() and not base.commit:
        raise InputError(f"The folder {base.name} lacks its weights, or some of them. Save or download it again.")
    for file in (file for file in base.weights() if file.suffix == ".safetensors"):
        try:
            safe_open(file, "np")
        except (SafetensorError, OSError) as error:
            raise InputError(f"The weights in {file} are unreadable or damaged ({error}). Get them again.") from None


def _is_path(model: str) -> bool:
    return not model or os.path.exists(model) or model.startswith((".", "/", "~")) or model.count("/") > 1


def _from_hub(model: str, revision: str | None) -> Location:
    if _is_path(model):
        raise InputError(
            f"The model {model!r} is not a folder with a config.json. Give a folder written by save_pretrained, "
            "or a hub name such as 'HuggingFaceTB/SmolLM2-135M-Instruct'."
        )
    import huggingface_hub.errors

    folders, absent = [], []
    for name in (CONFIG_FILE, ADAPTER_FILE, "tokenizer_config.json"):
        try:
            folders.append(Path(huggingface_hub.hf_hub_download(model, name, revision=revision)).parent)
        except huggingface_hub.errors.EntryNotFoundError as error:
            absent.append(error)
            if len(absent) == 2 and not folders:
                raise explain_load_failure(model, absent[0]) from None
        except Exception as error:  # the hub's HTTP library, and so its errors, change between versions
            raise explain_load_failure(model, error) from None
    return Location(model, folders[0], folders[0].name)


def explain_load_failure(model: str, error: BaseException, logged: Sequence[str] = ()) -> InputError:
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
    story = ". Then: ".join(" ".join(said.split())[:400].rstrip(".") for said in (*logged[-3:], str(error)))
    return InputError(
        f"Cannot load the model {model!r}: {story} ({type(error).__name__}). Install what is named there, or check "
        "that the model's files are whole and that the installed transformers knows its architecture."
    )
