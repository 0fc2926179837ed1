"""Every family against transformers, one input at a time."""

import threading

import numpy as np
import pytest
import soxr
import torch
import transformers
from PIL import Image

import extract
import probing_jax
from extract import processors, sharding
from probing_jax.errors import InputError
from probing_jax.models.towers import FAMILIES
from tests.media.samples import CONFIGS, melody, picture, saved_model, tiny_model

IMAGES = [picture(0), picture(1, (40, 70)), picture(2, (32, 32))]
CLIPS = [(melody(0, 0.31, 8000), 8000), (melody(1, 0.283), 16_000), (melody(2, 0.34, 44_100), 44_100)]


def alone(model, processor, example):
    """The model's hidden states as [tokens, width] or [width, height, width], and its last hidden state."""
    frames = None
    if isinstance(example, tuple):
        samples = soxr.resample(*example, 16_000)
        is_whisper = model.config.model_type == "whisper"
        inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", return_attention_mask=is_whisper)
        if is_whisper:
            frames = int(model._get_feat_extract_output_lengths(inputs.pop("attention_mask").sum()))
            model = model.encoder
    else:
        inputs, model = processor(example, return_tensors="pt"), getattr(model, "vision_model", model)
    with torch.no_grad():
        output = model(**inputs, output_hidden_states=True)
    return [state[0, :frames] for state in output.hidden_states], output.last_hidden_state[0, :frames]


def as_tokens(state):
    return state.flatten(1).T if state.ndim == 3 else state


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4 * float(np.abs(np.asarray(expected)).max()))


def test_every_family_has_a_tiny_model():
    assert CONFIGS.keys() == FAMILIES.keys()


@pytest.mark.parametrize("model_type", CONFIGS)
@pytest.mark.slow
def test_a_batch_equals_one_input_at_a_time(model_type, tmp_path):
    family, folder = FAMILIES[model_type], saved_model(tmp_path, model_type)
    examples = IMAGES if family.kind == "image" else CLIPS
    dumps = extract.activations(folder, examples, site=["residual", "final"], pooling=["auto", "max", "none"])
    default = "first" if model_type.startswith(("vit", "deit", "dinov2", "clip")) else "mean"
    pooled, every = dumps["residual", default], dumps["residual", "none"]
    assert pooled.layers == (0, 1, 2) and pooled.metadata.method == "sorted"
    assert_close(extract.activations(folder, examples, cache_dir=tmp_path / "with_the_last_block_cut_short"), pooled)

    model, processor = tiny_model(model_type)
    for row, example in enumerate(examples):
        (_, *states), last = alone(model, processor, example)
        own = slice(*every.offsets[row : row + 2])
        assert_close(dumps["final", "none"][0, own], as_tokens(last))
        # transformers gives the last of these after the final norm.
        for layer, state in enumerate(states[:2] if torch.equal(states[2], last) and not family.staged else states):
            tokens = as_tokens(state)
            width = tokens.shape[1]
            assert_close(pooled[layer, row, :width], tokens[0] if default == "first" else tokens.mean(0))
            assert_close(dumps["residual", "max"][layer, row, :width], tokens.amax(0))
            assert not pooled[layer, row, width:].any()
            if family.staged:
                assert pooled.metadata.widths[layer] == width
                side, last_side = round(len(tokens) ** 0.5), round(len(as_tokens(last)) ** 0.5)
                cells = tokens.reshape(last_side, side // last_side, last_side, side // last_side, width)
                tokens = cells.mean((1, 3)).flatten(0, 1)
            assert_close(every[layer, own, :width], tokens)


@pytest.mark.parametrize(
    ("model_type", "heads", "neurons"),
    [
        ("dinov2", "encoder.layer.1.attention", "encoder.layer.1.mlp"),
        ("wav2vec2", "encoder.layers.1.attention", "encoder.layers.1.feed_forward"),
    ],
)
def test_heads_and_neurons_are_what_enters_the_last_projections(model_type, heads, neurons):
    model, processor = tiny_model(model_type)
    examples = IMAGES if model_type == "dinov2" else CLIPS
    dumps = extract.activations(model, examples, processor, layers=[1], site=["heads", "neurons"], pooling=["mean"])
    seen = []
    for path in (heads, neurons):
        *_, last = (each for each in model.get_submodule(path).modules() if isinstance(each, torch.nn.Linear))
        last.register_forward_pre_hook(lambda _, args: seen.append(args[0][0].mean(0)))
    alone(model, processor, examples[1])
    assert_close(dumps["heads", "mean"][0, :, 1], seen[0].reshape(2, 8))
    assert_close(dumps["neurons", "mean"][0, 1], seen[1])


def test_a_model_that_padding_changes_runs_each_clip_alone():
    model, processor = tiny_model("hubert", conv_pos_batch_norm=True)
    with pytest.warns(UserWarning, match="Padding changes"):
        x = extract.activations(model, CLIPS, processor, layers=[0])
    assert_close(x[0], [alone(model, processor, clip)[0][1].mean(0) for clip in CLIPS])


@pytest.mark.parametrize(
    ("model_type", "options", "kept"), [("whisper", {}, 16_000), ("wav2vec2", {"max_length": 9}, 2885)]
)
def test_a_long_clip_is_truncated_with_a_warning(model_type, options, kept):
    model, processor = tiny_model(model_type)
    samples = melody(0, 1.5)
    for truncate, part in (("end", samples[:kept]), ("start", samples[-kept:])):
        with pytest.warns(UserWarning, match="1 of 1 clips were truncated"):
            x = extract.activations(model, [(samples, 16_000)], processor, layers=[0], truncate=truncate, **options)
        assert_close(x[0, 0], alone(model, processor, (part, 16_000))[0][1].mean(0))


def test_tokens_say_which_part_of_the_input_they_stand_for():
    model, processor = tiny_model("dinov2_with_registers")
    wide = [picture(0, (128, 64))]
    x = extract.activations(model, wide, processor, layers=[0], pooling="none")
    assert x.tokens(0)[:3] == ["[CLS]", "[REG]", "[REG]"]
    boxes = np.array([token.removeprefix("xywh=percent:").split(",") for token in x.tokens(0)[3:]], float)
    expected = [[25 + 12.5 * column, 25 * row, 12.5, 25] for row in range(4) for column in range(4)]
    np.testing.assert_allclose(boxes, expected, atol=1.5)
    patches = extract.activations(model, wide, processor, layers=[0], pooling="mean", skip_special=True)
    assert_close(patches[0, 0], x[0, 3:].mean(0))
    model, processor = tiny_model("wav2vec2")
    assert extract.activations(model, CLIPS, processor, pooling="none").tokens(1)[:2] == ["t=0.00,0.02", "t=0.02,0.04"]


def test_the_cache_goes_by_content_and_by_the_processor(tmp_path):
    folder, files = saved_model(tmp_path / "vit", "vit"), [tmp_path / "a.png", tmp_path / "b.png"]

    def key(model=folder, files=files, processor=None):
        return extract.activations(model, files, processor, layers=[0], cache_dir=tmp_path / "cache").metadata.key

    for seed, file in enumerate(files):
        picture(seed).save(file)
    data, keys = probing_jax.load_dataset(files), [key()]
    assert key(files=[files[0], files[1].rename(tmp_path / "c.png")]) == keys[0]
    picture(5).save(files[1])
    keys.append(key())
    with pytest.raises(InputError, match=r"b\.png has changed"):
        extract.activations(folder, data, cache_dir=tmp_path / "other")
    model, processor = tiny_model("vit")
    keys.append(key(model, processor=processor))
    processor.image_mean = (0.1, 0.2, 0.3)
    keys.append(key(model, processor=processor))
    processor.save_pretrained(folder)
    assert len({*keys, key()}) == 5


def test_a_stopped_extraction_resumes_and_threads_decode_only_a_few_ahead(tmp_path, monkeypatch):
    folder, images = saved_model(tmp_path, "vit"), [picture(seed) for seed in range(80)]
    whole = np.asarray(extract.activations(folder, images, cache_dir=tmp_path / "whole"))
    prepare, threads, calls = processors.ImageProcessor.__call__, [], []

    def count(self, image):
        threads.append(threading.current_thread())
        return prepare(self, image)

    def stop(self, *arguments):
        if len(calls) == 21:  # One measures, and twenty fill the first shard.
            raise KeyboardInterrupt
        calls.append(len(threads))
        return run(self, *arguments)

    run = processors.Tower.run
    monkeypatch.setattr(sharding, "SHARD_TEXTS", 40)
    monkeypatch.setattr(processors.ImageProcessor, "__call__", count)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(processors.Tower, "run", stop)
        extract.activations(folder, images, batch_tokens=34)
    assert all(prepared <= 2 * batch + 16 for batch, prepared in enumerate(calls))
    assert threading.current_thread() not in threads
    threads.clear()
    assert_close(extract.activations(folder, images), whole)
    assert len(threads) == 40


@pytest.mark.parametrize(
    ("model_type", "examples", "options", "message"),
    [
        ("vit", ["a.png"], {}, "reads images, but .* holds texts.*file_column"),
        ("vit", CLIPS, {}, "holds clips, but .* is of type vit.*whisper"),
        ("vit", IMAGES, {"template": "A {text}"}, "template .* does not apply to images"),
        ("vit", IMAGES, {"spans": [(0, 1)] * 3}, "spans"),
        ("vit", IMAGES, {"pooling": 17}, "needs 18 of the patches"),
        ("resnet", IMAGES, {"site": "heads"}, "by stage"),
        ("wav2vec2", [CLIPS[0], (melody(0, 0.01), 16_000)], {}, "give fewer: the list, item 1"),
    ],
)
def test_what_a_model_cannot_read_is_refused(model_type, examples, options, message):
    model, processor = tiny_model(model_type)
    with pytest.raises(InputError, match=message):
        extract.activations(model, examples, processor, **options)


@pytest.mark.parametrize("model_type", ["clip", "resnet", "wav2vec2", "whisper"])
@pytest.mark.slow
def test_other_weights_and_dtypes(model_type, tmp_path):
    folder, examples = saved_model(tmp_path, model_type), IMAGES if FAMILIES[model_type].kind == "image" else CLIPS
    own = np.asarray(extract.activations(folder, examples))
    first, again = (extract.activations(folder, examples, untrained=1, cache_dir=tmp_path / name) for name in "ab")
    assert np.array_equal(first, again) and np.abs(first - own).max() > 0.1 * np.abs(own).max()
    narrow = extract.activations(folder, examples, dtype="bfloat16")
    assert 0 < np.linalg.norm(narrow - own) < 0.05 * np.linalg.norm(own)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "facebook/dinov2-small",
        "google/vit-base-patch16-224",
        "microsoft/resnet-50",
        "facebook/wav2vec2-base-960h",
        "openai/whisper-tiny",
    ],
)
def test_real_weights_that_are_on_this_machine(name, data_dir):
    import soundfile

    try:
        model = transformers.AutoModel.from_pretrained(name, local_files_only=True)
    except OSError:
        pytest.skip(f"{name} has not been downloaded")
    if FAMILIES[model.config.model_type].kind == "image":
        files = [data_dir / f"eurosat/{label}/{label}_1.jpg" for label in ("River", "Forest")]
        processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
        examples = [Image.open(file).copy() for file in files]
    else:
        files = [data_dir / f"fsdd/recordings/{clip}.wav" for clip in ("0_jackson_0", "3_theo_1")]
        processor = transformers.AutoFeatureExtractor.from_pretrained(name)
        examples = [soundfile.read(file, dtype="float32") for file in files]
    dumps = extract.activations(name, files, site=["residual", "final"], pooling=["mean"])
    for row, example in enumerate(examples):
        (_, *states), last = alone(model, processor, example)
        assert_close(dumps["final", "mean"][0, row], as_tokens(last).mean(0))
        for layer, tokens in enumerate(map(as_tokens, states[:-1])):
            assert_close(dumps["residual", "mean"][layer, row, : tokens.shape[1]], tokens.mean(0))
