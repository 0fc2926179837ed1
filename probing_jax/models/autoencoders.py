"""Finding a sparse autoencoder's files, and what they say: SAELens, EleutherAI's sparsify, and Gemma Scope."""

import json
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from probing_jax.activations.extraction import MODULE_SITE, Extraction, SaeSource, resolve_layers
from probing_jax.errors import InputError
from probing_jax.models.info import ModelInfo
from probing_jax.models.locate import explain_load_failure, file_hash
from probing_jax.support.files import StrPath
from probing_jax.support.manifests import digest
from probing_jax.support.phrases import listing

_CONFIG, _SAELENS, _SPARSIFY, _GEMMA_SCOPE = "cfg.json", "sae_weights.safetensors", "sae.safetensors", "params.npz"
_HOOKS = {  # TransformerLens's, within a block
    "hook_resid_post": "residual",
    "hook_attn_out": "attention",
    "hook_mlp_out": "mlp",
    "attn.hook_z": "heads",
    "mlp.hook_post": "neurons",
}
# Gemma 2 and 3 normalise what a sublayer gives, and their autoencoders read it after that.
_AFTER_NORM = {"attention": f"{MODULE_SITE}post_attention_layernorm", "mlp": f"{MODULE_SITE}post_feedforward_layernorm"}
_VECTORS = {  # of each kind, with a number for each latent
    "standard": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "topk": ("b_enc",),
    "groupmax": ("b_enc",),
    "gated": ("b_gate", "r_mag", "b_mag"),
}
_NORMS = ("none", "layer_norm", "constant_norm_rescale")


@dataclass(frozen=True, kw_only=True)
class Autoencoder:
    """How to run the tensors in a file.

    Attributes:
        kind: the activation, one of `_VECTORS`. `k` is that of topk and groupmax.
        hook: where it reads, in TransformerLens's words or as a module's path; empty if the files do not say.
        norm: how each input vector is normalised, one of `_NORMS`.
        centred: whether it was trained on vectors less their own mean; None if the files do not say.
        by_decoder_norm: whether latents are scaled by the lengths of their decoder rows.
        embedding_scale: whether the inputs are its training inputs times the root of their width.
    """

    weights: Path
    kind: str
    k: int = 0
    hook: str = ""
    subtracts_bias: bool = True
    norm: str = "none"
    centred: bool | None = False
    by_decoder_norm: bool = False
    embedding_scale: bool = False


def tensor_name(stored: str) -> str:
    """SAELens's name. sparsify's `encoder.weight` keeps its own, since it is the transpose of `W_enc`."""
    return {"encoder.bias": "b_enc", "finetuning_scaling_factor": "scaling_factor"}.get(
        stored, re.sub("^w_", "W_", stored)
    )


def find_autoencoder(path: str) -> Autoencoder:
    """From a folder, a file in it, or the same on the hub as OWNER/REPOSITORY/PATH, which is downloaded."""
    named = Path(path).name
    if named.endswith(".npz"):
        folder, names = str(Path(path).parent), [named]
    else:
        folder = str(Path(path).parent) if named in (_CONFIG, _SAELENS, _SPARSIFY) else path
        names = [_CONFIG, _GEMMA_SCOPE]
    if (file := _first_file(folder, names)).suffix == ".npz":
        return _gemma_scope(file)
    try:
        config = dict(json.loads(file.read_bytes()))
        if "d_sae" in config or "k" not in config:
            return _saelens(config, _first_file(folder, [_SAELENS]))
        return _sparsify(config, _first_file(folder, [_SPARSIFY]))
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise InputError(f"{file} is not an autoencoder's config ({error!r}). Save or download it again.") from None


def with_autoencoders(settings: Extraction, info: ModelInfo, cache_dir: StrPath | None) -> Extraction:
    """The settings with what the files say. Unless site sae is named, it joins the site that they read."""
    given = next((site for site in settings.sites if site != "sae"), "residual")
    sources = [_resolved(source, given, info, cache_dir) for source in settings.sae]
    layers = sorted(int(source.layer or 0) for source in sources)
    if len({(source.site, source.size) for source in sources}) > 1 or len(set(layers)) < len(layers):
        found = listing(f"{each.size:,} latents of {each.site} at layer {each.layer}" for each in sources)
        raise InputError(
            f"The autoencoders of a run need one site, one size and a layer each, not {found}. Run them apart."
        )
    if settings.layers != "all":
        asked = resolve_layers(settings.layers, info.depth, info.name)
        if absent := [layer for layer in asked if layer not in layers]:
            raise InputError(f"layers (--layers) asks for {absent}, but the autoencoders read {layers}. Leave it out.")
        layers = list(asked)
    raw = [str(sources[0].site)] if settings.sites == ("residual",) else settings.sites
    sites = settings.sites if "sae" in settings.sites else [*raw, "sae"]
    return replace(settings, sae=sources, layers=layers, sites=sites)


def _resolved(source: SaeSource, given_site: str, info: ModelInfo, cache_dir: StrPath | None) -> SaeSource:
    found = find_autoencoder(source.path)
    width, size = _sizes(found)
    content = digest([file_hash(found.weights, cache_dir), {**vars(found), "weights": None, "hook": None}])[:16]
    if source.hash not in (None, content):
        raise InputError(f"The autoencoder {source.path} has changed since the probes were fitted. Restore it.")
    site, layer = _place(found.hook, info.family) if found.hook else (source.site or given_site, source.layer)
    if layer is None:
        raise InputError(
            f"The files of {source.path} do not say which layer it reads. Give it as sae={{12: PATH}} (--sae=12=PATH), "
            "with site (--site) unless it reads the residual stream."
        )
    if not -info.depth <= layer < info.depth or (site in ("residual", "embeddings") and width != info.width):
        raise InputError(
            f"The autoencoder {source.path} reads vectors of width {width:,} at layer {layer}, but {info.name} has "
            f"{info.depth} layers of width {info.width:,}. Use the model that it was trained on."
        )
    if source.layer is not None and source.layer % info.depth != layer % info.depth:
        raise InputError(
            f"{source.path} is given for layer {source.layer}, but its files say {found.hook}, which is site {site} at "
            f"layer {layer}. Give it without a layer."
        )
    layer = {"embeddings": 0, "final": info.depth - 1}.get(site, layer % info.depth)
    path = Path(source.path).expanduser()
    return SaeSource(str(path.absolute()) if path.exists() else source.path, layer, site, size, content)


def _place(hook: str, family: str) -> tuple[str, int]:
    """Our site and layer."""
    if hook.rpartition(".")[2] in ("hook_embed", "embed_tokens", "embed_in") or hook == "blocks.0.hook_resid_pre":
        return "embeddings", 0
    match = re.fullmatch(r"[\w.]*?\.(\d+)\.?([\w.]*)", hook)
    layer, part = (int(match[1]), match[2]) if match else (0, "hook_")
    if part == "hook_resid_pre":
        return "residual", layer - 1
    if site := _HOOKS.get(part):
        return _AFTER_NORM.get(site, site) if family in ("gemma2", "gemma3") else site, layer
    if "hook_" in part:
        raise InputError(
            f"This autoencoder reads {hook}, which is none of our sites. Use one of the residual stream between "
            "blocks, of attention, of heads, of an MLP or of its neurons."
        )
    return f"{MODULE_SITE}{part}" if part else "residual", layer


def _saelens(config: dict[str, Any], weights: Path) -> Autoencoder:
    about = {**config, **(config.get("metadata") or {})}
    kind, activation = (
        config.get("architecture", "standard"),
        config.get("activation_fn_str") or config.get("activation_fn"),
    )
    kind = "topk" if activation == "topk" else kind
    norm = str(config.get("normalize_activations") or "none")
    if norm in ("expected_average_only_in", "True"):
        raise InputError(
            f"The autoencoder {weights.parent} scales its inputs by a constant that is not in its files. Load it with "
            "SAELens by its release name, which folds that into the weights, and write it out with save_model."
        )
    others = {
        f"the architecture {kind}": kind not in ("standard", "jumprelu", "topk", "gated"),
        f"the activation {activation}": activation not in (None, "relu", "topk"),
        f"the normalisation {norm}": norm not in _NORMS,
        "a single head": about.get("hook_head_index") is not None,
    }
    if unknown := [name for name, is_used in others.items() if is_used]:
        raise InputError(
            f"The autoencoder {weights.parent} uses {listing(unknown)}, which cannot be read here. Use a standard, "
            "JumpReLU, top-k or gated one, or save its latents and give those as --activations."
        )
    hook = about.get("hook_name") or about.get("hook_point") or ""
    # TransformerLens can centre what a LayerNorm model writes to the stream. Older versions did not record it.
    centred = (about.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    if not re.search("hook_(embed|resid_|(attn|mlp)_out)", hook) or (centred is None and "metadata" in config):
        centred = False
    return Autoencoder(
        weights=weights,
        kind=kind,
        k=int(config.get("k") or config["activation_fn_kwargs"]["k"]) if kind == "topk" else 0,
        hook=hook,
        subtracts_bias=bool(config.get("apply_b_dec_to_input", True)),
        norm=norm,
        centred=centred,
        by_decoder_norm=kind == "topk" and bool(config.get("rescale_acts_by_decoder_norm")),
    )


def _sparsify(config: dict[str, Any], weights: Path) -> Autoencoder:
    kind, folder = config.get("activation", "topk"), weights.absolute().parent.name
    if config.get("transcode") or kind not in ("topk", "groupmax"):
        what = "is a transcoder" if config.get("transcode") else f"has the activation {kind}"
        raise InputError(f"{weights.parent} {what}, which cannot be read here. Use a top-k autoencoder.")
    is_module = re.fullmatch(r"(\w+\.)*((layers?|h|blocks?)\.\d+(\.\w+)*|embed_tokens|embed_in)", folder)
    return Autoencoder(weights=weights, kind=kind, k=int(config["k"]), hook=folder if is_module else "")


def _gemma_scope(file: Path) -> Autoencoder:
    """It has no config. The names of its repository and folders say where it reads."""
    where = file.absolute().as_posix()
    match = re.search(r"gemma-scope-[^/]*-(res|mlp|att|transcoders)\b.*/(?:layer_(\d+)|embedding)/", where)
    if match and match[1] == "transcoders":
        raise InputError(f"{file} is a transcoder, which cannot be read here. Use an autoencoder.")
    parts = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z"}
    hook = "" if not match else f"blocks.{match[2]}.{parts[match[1]]}" if match[2] else "hook_embed"
    return Autoencoder(
        weights=file, kind="jumprelu", hook=hook, subtracts_bias=False, embedding_scale=hook == "hook_embed"
    )


def _sizes(found: Autoencoder) -> tuple[int, int]:
    """The width of its inputs, and its latents. Refuses tensors that are missing or do not fit each other."""
    from safetensors import SafetensorError

    try:
        shapes = {tensor_name(name): shape for name, shape in _shapes(found.weights).items()}
        size, width = shapes["W_dec"]
        encoder = {"encoder.weight": (size, width)} if "encoder.weight" in shapes else {"W_enc": (width, size)}
        expected = {**encoder, "b_dec": (width,), **dict.fromkeys(_VECTORS[found.kind], (size,))}
        if wrong := [name for name, shape in expected.items() if shapes[name] != shape]:
            raise ValueError(f"{wrong[0]} has shape {shapes[wrong[0]]}, not {expected[wrong[0]]}")
        if found.kind in ("topk", "groupmax") and not 0 < found.k <= size:
            raise ValueError(f"k is {found.k}")
    except (OSError, ValueError, KeyError, SafetensorError, zipfile.BadZipFile) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{found.weights} is not a whole {found.kind} autoencoder: {problem}. Get it again.") from None
    return width, size


def _shapes(file: Path) -> Mapping[str, tuple[int, ...]]:
    """From the headers alone."""
    from safetensors import safe_open

    if file.suffix != ".npz":
        with safe_open(file, "np") as tensors:
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
    shapes = {}
    with zipfile.ZipFile(file) as archive:
        for name in archive.namelist():
            with archive.open(name) as stream:
                np.lib.format.read_magic(stream)
                shapes[name.removesuffix(".npy")] = np.lib.format.read_array_header_1_0(stream)[0]
    return shapes


def _first_file(folder: str, names: list[str]) -> Path:
    local, parts = Path(folder).expanduser(), folder.split("/")
    if local.exists() or len(parts) < 2 or folder.startswith((".", "/", "~")) or Path(parts[0]).exists():
        files: Iterator[Path] = (local / name for name in names)
    else:
        files = _on_hub("/".join(parts[:2]), ["/".join([*filter(None, parts[2:]), name]) for name in names])
    if file := next((file for file in files if file.is_file()), None):
        return file
    raise InputError(
        f"{folder} holds no {' or '.join(names)}. Give the folder of one autoencoder, which on the hub is such as "
        "OWNER/REPOSITORY/layers.10."
    )


def _on_hub(repository: str, names: list[str]) -> Iterator[Path]:
    """The files that the repository has. The hub is asked only if none of them is on this machine."""
    import huggingface_hub.errors

    try:
        cached = (huggingface_hub.try_to_load_from_cache(repository, name) for name in names)
        yield from (Path(file) for file in cached if isinstance(file, str))
        for name in names:
            with suppress(huggingface_hub.errors.RemoteEntryNotFoundError):
                yield Path(huggingface_hub.hf_hub_download(repository, name))
    except Exception as error:  # the hub's HTTP library, and so its errors, change between versions
        raise InputError(str(explain_load_failure(repository, error)).replace("model", "autoencoder", 1)) from None
