"""The public functions. Each takes a hub name, a folder or a loaded transformers model.

PyTorch and transformers take seconds to import, so they wait until a model has to run.
"""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import TYPE_CHECKING, Any, overload

from numpy.typing import ArrayLike

from probing_jax.activations.dump import Dump
from probing_jax.activations.extraction import AUTO, Extraction, check_texts
from probing_jax.activations.inputs import as_dataset
from probing_jax.errors import InputError
from probing_jax.models.interventions import DEFAULT_ANSWERS, DEFAULT_PAIR, PatchResult
from probing_jax.models.model import Readable, open_model
from probing_jax.models.replies import GENERATION_OPTIONS, Sampling
from probing_jax.models.sources import ModelSource, TokenizerSource
from probing_jax.support.files import StrPath
from probing_jax.support.phrases import suggest

if TYPE_CHECKING:
    from probing_jax.data.dataset import Dataset

_LOADING = ("dtype", "quantize", "revision", "trust_remote_code", "device_map", "blocks", "batch_tokens", "pack")
_OPTIONS = [
    name for name in vars(Extraction()) if name not in ("layers", "sites", "poolings", "may_mix", "modules", "latents")
]

LayerChoice = str | int | Iterable[int]
Pooling = str | int


@overload
def activations(  # type: ignore[overload-overlap]  # a string is also a sequence of strings
    model: ModelSource,
    texts: Readable,
    tokenizer: TokenizerSource = ...,
    layers: LayerChoice = ...,
    site: str = ...,
    pooling: Pooling = ...,
    **options: Any,
) -> Dump: ...
@overload
def activations(
    model: ModelSource,
    texts: Readable,
    tokenizer: TokenizerSource = ...,
    layers: LayerChoice = ...,
    site: Sequence[str] = ...,
    pooling: Sequence[Pooling] = ...,
    **options: Any,
) -> dict[tuple[str, Pooling], Dump]: ...
def activations(
    model: ModelSource,
    texts: Readable,
    tokenizer: TokenizerSource = None,
    layers: LayerChoice = "all",
    site: str | Sequence[str] = "residual",
    pooling: Pooling | Sequence[Pooling] = AUTO,
    *,
    spans: ArrayLike | None = None,
    cache_dir: StrPath | None = None,
    **options: Any,
) -> Dump | dict[tuple[str, Pooling], Dump]:
    """Reads one vector for each layer and example.

    Args:
        model: A hub name or a folder, of a model or of a LoRA adapter; a loaded model; or `openai:NAME`.
        texts: Strings; conversations, each a list of {"role": ..., "content": ...}; or a Dataset. Or
            images or clips: each a `pathlib.Path`, a PIL image or (samples, rate).
        tokenizer: By default the one saved with the model. For images or clips it is the model's processor.
        layers: "all" or block numbers. Layer i is the output of block i before any final norm; -1 is the last.
        site: residual, attention, mlp, heads, neurons, router, module:PATH, embeddings, final, or output for the
            embedding that a sentence-transformers model returns; or a list of them.
        pooling: last, first, mean, max, a position such as -2, or none for every token; or a list of them. By
            default it follows the model: its own if it is a sentence-transformers model, the mean for another
            encoder, and the last token for a decoder. For images and clips, the class token if any, else the mean.
        spans: (start, end) in characters for each text; by default a Dataset's own. The pooling then works on the
            tokens that overlap the span, so "last" is its last token. A text with several spans runs once.
        cache_dir: Where dumps are kept. A loaded model is cached only if this is given: it is then known by its
            weights, config and tokenizer, and hooks of your own would go unnoticed.
        **options: template, chat, chat_options, role, last_turn, skip_thinking, max_length, truncate, trim,
            skip_first, skip_special, storage, dtype, quantize, revision, trust_remote_code, device_map, blocks,
            batch_tokens, pack and api_base_url, as the flags of those names; and untrained, a seed for random weights.
            With sae, a sparse autoencoder's folder or hub path, a list of them or a dict of them by layer, the result
            is its latents. A list of sites then gives those too, beside "sae". sae_check is as its flag.

    Returns:
        A `Dump`: array-like float32 [layers, examples, width] in the order of `texts`, read from disk on demand. It
        leaves out, with a warning, examples whose span or role is lost to truncation: `.kept` then lists the others.
        If `site` or `pooling` is a list, a dict of them by (site, pooling).

    >>> x = activations("HuggingFaceTB/SmolLM2-135M-Instruct", ["Good work.", "Bad work."], layers=[0, 2])
    >>> x.shape[:2], x.layers
    ((2, 2), (0, 2))
    >>> x = activations("HuggingFaceTB/SmolLM2-135M-Instruct", ["a cat sat"], spans=[(2, 5)], pooling="none")
    >>> x.tokens(0), x.offsets.tolist()
    ([' cat'], [0, 1])
    """
    _check_options(options, _OPTIONS, cache_dir)
    settings = Extraction(layers, site, pooling, **options)  # type: ignore[arg-type]
    if settings.sae and isinstance(site, str) and site != "sae":  # which says where it reads, if its files do not
        settings = replace(settings, sae=[each._replace(site=site) for each in settings.sae], sites="sae")
    opened = open_model(model, tokenizer, in_child=False)
    dumps = opened.dumps({"": as_dataset(texts, spans)}, settings, cache_dir)[""]
    for message in dict.fromkeys(message for dump in dumps.values() for message in dump.warnings):
        warnings.warn(message, stacklevel=2)
    if isinstance(site, str) and isinstance(pooling, str | Integral):
        return next(iter(dumps.values()))
    given = pooling if isinstance(pooling, Iterable) and not isinstance(pooling, str) else [pooling]
    spelt = {str(each): each for each in given}  # a position stays the number that it was given as
    return {(site, spelt.get(name, name)): dump for (site, name), dump in dumps.items()}


def generate(
    model: ModelSource,
    prompts: Readable,
    tokenizer: TokenizerSource = None,
    *,
    max_new_tokens: int = Sampling.max_new_tokens,
    samples: int = Sampling.samples,
    temperature: float = Sampling.temperature,
    top_p: float = Sampling.top_p,
    seed: int = Sampling.seed,
    cache_dir: StrPath | None = None,
    **options: Any,
) -> "Dataset":
    """Samples the model's replies to prompts, through its chat template. An interrupted call resumes from the cache.

    Args:
        model: A hub name, a folder or a loaded causal language model.
        prompts: Strings, each a user's turn; conversations that await a reply; or a Dataset of either.
        tokenizer, cache_dir: As in `activations`.
        max_new_tokens: The most tokens in a reply.
        samples: Replies to each prompt.
        temperature, top_p: Of the sampling. Temperature 0 takes the likeliest token. The checkpoint's own sampling
            settings are not used.
        seed: With the prompt and the number of the sample, it decides a reply.
        **options: template, chat_options, trim, dtype, quantize, revision, trust_remote_code, device_map, batch_tokens.

    Returns:
        A `Dataset` of conversations without labels, with the samples of each prompt in turn, grouped by prompt. It
        keeps each reply's token ids for `activations`, and `.cut` marks the replies that reached the limit.

    >>> chats = generate("HuggingFaceTB/SmolLM2-135M-Instruct", ["Name a fruit."], max_new_tokens=4, samples=2)
    >>> [turn["role"] for turn in chats.texts[0]], chats.groups.tolist()
    (['user', 'assistant'], [0, 0])
    """
    _check_options(options, GENERATION_OPTIONS, cache_dir)
    sampling = Sampling(max_new_tokens, samples, temperature, top_p, seed)
    return open_model(model, tokenizer, in_child=False).generate(prompts, sampling, Extraction(**options), cache_dir)


def patch(
    model: ModelSource,
    clean: str | Sequence[str] | None = None,
    corrupted: str | Sequence[str] | None = None,
    answers: Sequence[str] = DEFAULT_ANSWERS,
    tokenizer: TokenizerSource = None,
    *,
    cache_dir: StrPath | None = None,
    **options: Any,
) -> PatchResult:
    """Puts each block output of the clean run, a token at a time, into the corrupted run of a causal model.

    Args:
        model: A hub name, a folder or a loaded causal language model.
        clean, corrupted: Two prompts, or two lists of them whose pairs are averaged; by default a five-shot pair on
            toxicity. Prompts of different lengths are aligned at their ends from their first difference on.
        answers: Two continuations, compared at their first different token.
        tokenizer, cache_dir: As in `activations`.
        **options: dtype, quantize, revision, trust_remote_code, device_map, blocks, batch_tokens and pack.

    Returns:
        A `PatchResult`, whose `logit_diff` [layers, tokens] is the logit of `answers[0]` minus that of `answers[1]`
        after the prompt, with that one block output patched.

    >>> prompts = "The capital of France is", "The capital of Italy is"
    >>> result = patch("HuggingFaceTB/SmolLM2-135M-Instruct", *prompts, answers=(" Paris", " Rome"))
    >>> result.logit_diff.shape[1] == len(result.tokens)
    True
    """
    _check_options(options, _LOADING, cache_dir)
    if clean is None and corrupted is None:
        clean, corrupted = DEFAULT_PAIR
    if clean is None or corrupted is None:
        raise InputError("Patching compares two prompts. Give both clean and corrupted, or neither.")
    cleans, corrupteds = (check_texts([each] if isinstance(each, str) else each) for each in (clean, corrupted))
    if len(cleans) != len(corrupteds):
        raise InputError(f"There are {len(cleans)} clean prompts and {len(corrupteds)} corrupted. Give them in pairs.")
    pairs = list(zip(cleans, corrupteds, strict=True))
    result = open_model(model, tokenizer, in_child=False).patch(pairs, answers, Extraction(**options), cache_dir)
    for message in result.warnings:
        warnings.warn(message, stacklevel=2)
    return result


def _check_options(options: Iterable[str], known: Sequence[str], cache_dir: object) -> None:
    if not isinstance(cache_dir, str | os.PathLike | None):
        raise InputError(f"cache_dir must be a folder, not {cache_dir!r}.")
    for name in options:
        if name not in known:
            raise InputError(f"There is no option {name!r} here.{suggest(name, known)} Choose from {', '.join(known)}.")
