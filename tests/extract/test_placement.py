"""Devices and dtypes, with GPUs that are mocked, and with a real one where there is one."""

import sys
from dataclasses import replace

import pytest
import torch

import extract
from extract import loading, placement, sharding
from extract.reader import Reader
from probing_jax.activations.extraction import Extraction
from probing_jax.errors import InputError
from probing_jax.models import dtypes, ranks
from tests.extract.oracle import TEXTS, assert_close, one_at_a_time
from tests.tiny_models import save_tiny_model, tiny_model, tiny_tokenizer

BILLION = 10**9
SIZES = {"float32": 8 * BILLION, "bfloat16": 4 * BILLION}


@pytest.fixture
def gpus(monkeypatch):
    """Gives the machine GPUs with so many free gigabytes."""

    def install(*free, bfloat16=True):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(free))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (free[gpu] * BILLION, 80 * BILLION))
        monkeypatch.setattr(
            torch.cuda, "is_bf16_supported", lambda including_emulation=True: bfloat16 or including_emulation
        )

    return install


def choose(stored_in_bfloat16=False, **settings):
    """For a model of 8 GB in float32."""
    found = placement.choose_placement(Extraction(**settings), stored_in_bfloat16, SIZES.get)
    return found.dtype, found.device_map


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("free", "asked", "expected"),
    [
        ((16, 16), {}, ("float32", "cuda:0")),
        ((16, 16), {"stored_in_bfloat16": True}, ("bfloat16", "cuda:0")),
        ((1, 16), {}, ("float32", "cuda:1")),
        ((6, 6), {}, ("float32", "auto")),
        ((6, 6), {"dtype": "bfloat16"}, ("bfloat16", "cuda:0")),
        ((6,), {"dtype": "float32"}, ("float32", "auto")),
        ((16, 16), {"device_map": "balanced"}, ("float32", "balanced")),
        ((1, 16), {"device_map": torch.device("cuda:1")}, ("float32", "cuda:1")),
        ((16,), {"device_map": "cpu", "stored_in_bfloat16": True}, ("float32", "cpu")),
    ],
)
def test_one_gpu_and_the_stored_precision_are_used_where_they_fit(free, asked, expected, gpus):
    gpus(*free)
    assert choose(**asked) == expected


@pytest.mark.slow
def test_a_quantised_model_needs_less_room_but_for_the_experts_that_bitsandbytes_skips(gpus, tmp_path):
    pytest.importorskip("bitsandbytes")
    folder = save_tiny_model(tmp_path, "qwen3_moe", moe_intermediate_size=512)
    with loading.opened(folder, None, Extraction(quantize="int4"), head=True) as (model, _):
        real = model.get_memory_footprint() / 0.8 / BILLION  # the free memory that it just fits in
    for share, device in ((1.05, "cuda:0"), (0.95, "auto")):
        gpus(share * real)
        assert loading.placed(folder, Extraction(quantize="int4", dtype="float32")).device_map == device


@pytest.mark.parametrize(("device", "message"), [("gpu", "Give a device"), ("cuda:1", "sees 1 GPUs")])
def test_a_device_that_is_not_there_is_refused(device, message, gpus):
    gpus(16)
    with pytest.raises(InputError, match=message):
        choose(device_map=device)


def test_bfloat16_for_lack_of_room_is_warned_of(gpus):
    gpus(6)
    with pytest.warns(UserWarning, match="8.0 GB in float32"):
        assert choose() == ("bfloat16", "cuda:0")


def test_emulated_bfloat16_is_not_used(gpus):
    gpus(16, bfloat16=False)
    assert choose(stored_in_bfloat16=True) == ("float32", "cuda:0")


@pytest.mark.parametrize(
    "names", [("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID")]
)
def test_each_rank_has_its_own_gpu_and_its_share_of_a_small_dataset(names, gpus, monkeypatch):
    for name, value in zip(names, "682", strict=True):
        monkeypatch.setenv(name, value)
    texts, shards, read = [f"cat {i:02}" for i in range(80)], [], Reader.read
    monkeypatch.setattr(Reader, "read", lambda *args: shards.append([each.text for each in args[1]]) or read(*args))
    extract.activations(tiny_model(), texts, tiny_tokenizer())
    assert len(texts) < sharding.SHARD_TEXTS and shards[0] == texts[60:70]
    gpus(16, 16, 16, 16)
    assert choose() == ("float32", "cuda:2")
    assert ranks.is_rank_zero() == (names[0] != "RANK")


def test_the_device_is_told_and_a_gpu_that_pytorch_cannot_use_is_warned_of(gpus, tmp_path, monkeypatch, capsys):
    gpus()
    monkeypatch.setattr(placement, "nvidia_capability", lambda: 9)
    with pytest.warns(UserWarning, match="has an NVIDIA GPU"):
        extract.activations(save_tiny_model(tmp_path), TEXTS, device_map="auto")
    assert "on cpu, in float32." in capsys.readouterr().err.partition("Extracting")[0]


def test_auto_is_served_the_dtype_that_this_machine_would_run(tmp_path, monkeypatch):
    save_tiny_model(tmp_path)
    tiny_model().to(torch.bfloat16).save_pretrained(tmp_path)
    paths = {dtype: extract.activations(tmp_path, TEXTS, dtype=dtype).path for dtype in ("float32", "bfloat16")}
    monkeypatch.setitem(sys.modules, "extract.tasks", None)
    for capability, dtype in ((9, "bfloat16"), (7, "float32"), (0, "float32")):
        monkeypatch.setattr(dtypes, "nvidia_capability", lambda capability=capability: capability)
        assert extract.activations(tmp_path, TEXTS).path == paths[dtype]


@pytest.mark.slow
def test_pytorch_s_cache_is_emptied_afterwards(monkeypatch):
    model, emptied, read = tiny_model(), [], Reader.read

    def read_and_find_a_gpu(*args):
        vectors = read(*args)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(True))
        return vectors

    monkeypatch.setattr(Reader, "read", read_and_find_a_gpu)
    extract.activations(model, TEXTS, tiny_tokenizer())
    assert emptied


def test_a_float16_model_is_widened_without_a_second_copy_and_comes_back_the_same():
    model = tiny_model().half()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    storage = torch.multiprocessing.reductions.StorageWeakRef(model.lm_head.weight.untyped_storage())
    with loading.opened(model, tiny_tokenizer(), Extraction()):
        assert model.dtype == torch.float32 and storage.expired()
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    model(torch.tensor([[3, 4]])).logits.sum().backward()  # it can still be trained


@pytest.mark.skipif(not torch.cuda.is_available() or not torch.version.cuda, reason="needs an NVIDIA GPU")
def test_on_a_real_gpu(tmp_path, capsys):
    assert dtypes.nvidia_capability() == torch.cuda.get_device_capability(0)[0]
    x = extract.activations(save_tiny_model(tmp_path), TEXTS)
    assert "on cuda:0, in float32." in capsys.readouterr().err
    assert_close(x, one_at_a_time(tiny_model(), tiny_tokenizer(), TEXTS))


def test_a_cache_that_auto_filled_on_a_gpu_serves_a_machine_without_one(tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path / "model")
    with monkeypatch.context() as on_gpu:
        on_gpu.setattr(loading, "placed", lambda _, settings: replace(settings, dtype="bfloat16", device_map="cpu"))
        dump, grid = extract.activations(folder, TEXTS), extract.patch(folder, "the cat is", "the mat is")
    chosen = extract.activations(folder, TEXTS[:2], dtype="bfloat16")
    assert extract.activations(folder, TEXTS[:2]).metadata.dtype == "float32" != chosen.metadata.dtype
    monkeypatch.setitem(sys.modules, "extract.tasks", None)
    assert extract.activations(folder, TEXTS).path == dump.path and dump.metadata.dtype == "bfloat16"
    again = extract.patch(folder, "the cat is", "the mat is")
    assert again.tokens == grid.tokens and (again.logit_diff == grid.logit_diff).all()
    with pytest.raises(ImportError):  # another question is no hit
        extract.patch(folder, "the cat is", "the mat is", answers=(" yes", " no"))
