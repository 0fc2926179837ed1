"""The runs in `first_release.zip`, and the script that made it with the code of commit faed6f6:

    cd EMPTY_FOLDER && PYTHONPATH=CHECKOUT_OF_faed6f6 python PATH/TO/cases.py

The archive holds the cache, each run stopped after its first layer (`unfinished/`) and then resumed (`finished/`), and
the scores of the saved probes. To keep it small, figures are left out and reports are emptied.
"""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np

import probing_jax
from probing_jax.cli.main import main

WORDS = "? the patch test is looks seems very quite good fine neat bad awful broken".split()  # noqa: SIM905
WIDTH = 8
FLAGS = ["--models=model", "--datasets=reviews.csv", "--folds=2"]


def write_inputs():
    """Into the working folder, the same to the byte on every machine: the cache key hashes a model's files."""
    random = np.random.RandomState(0)  # Its stream is frozen.
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2}
    vocabulary = {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "?"}
    files = {
        "config.json": {"model_type": "llama", "vocab_size": len(WORDS), "tie_word_embeddings": True, **sizes},
        "tokenizer.json": {"added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    Path("model").mkdir()
    for name, content in files.items():
        Path("model", name).write_bytes(json.dumps(content).encode())

    shapes = {"embed_tokens": [len(WORDS), WIDTH], "norm": [WIDTH]}
    for block in ("layers.0", "layers.1"):
        products = [*(f"self_attn.{name}" for name in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
        shapes |= {f"{block}.{name}_proj": [WIDTH, WIDTH] for name in products}
        shapes |= {f"{block}.{name}_layernorm": [WIDTH] for name in ("input", "post_attention")}
    header, weights = {"__metadata__": {"format": "pt"}}, b""
    for name, shape in shapes.items():
        start, weights = len(weights), weights + (random.randint(-64, 65, shape) / 64).astype("<f4").tobytes()
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(weights)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    Path("model/model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + weights)

    lines = ["text,label"]
    for row in range(80):
        words = [WORDS[i] for i in (*random.randint(1, 9, 4), 9 + 3 * (row % 2) + random.randint(3))]
        lines.append(f"{' '.join(random.permutation(words))},{row % 2}")
    Path("reviews.csv").write_bytes("\n".join(lines).encode())


def arrays():
    """Activations, classes and a quantity."""
    x = np.random.RandomState(1).randint(-64, 65, (2, 80, WIDTH)) / 32
    quantity = x[0, :, 0] + x[1, :, 1] + x[1, :, 2] ** 2 / 3
    return x.astype(np.float32), (quantity > np.median(quantity)).astype(int), quantity


def command(*flags):
    if status := main([*FLAGS, *flags]):
        raise KeyboardInterrupt(status)


def sweep_a_dump():
    import extract

    data = probing_jax.load_dataset("reviews.csv")
    probing_jax.sweep(extract.activations("model", data.texts), data.labels, folds=2, output_dir="dump")


# By output folder. The first is what the command chooses when it is given none.
RUNS = {
    "outputs/sweep-4d1378": command,
    "toxicity": lambda: command("--recipe=toxicity", "--experiment=transfer", "--hidden=8", "--output_dir=toxicity"),
    "dump": sweep_a_dump,
    "regression": lambda: probing_jax.sweep(arrays()[0], arrays()[2], folds=2, output_dir="regression"),
}


def probe_scores(folder):
    """[probes, layers, examples], from the saved probes."""
    names = ["ridge" if "regression" in str(folder) else "logistic", "mlp"]
    probes = [[probing_jax.load_probe(folder, layer, name) for layer in (0, 1)] for name in names]
    return np.array([[probe.decision_function(arrays()[0][0]) for probe in layers] for layers in probes])


def _write_archive():
    from probing_jax.train.checkpoints import Checkpoints

    os.environ["PROBING_JAX_CACHE"], save = "cache", Checkpoints.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    write_inputs()
    for folder, run in RUNS.items():
        for state, saving in {"unfinished": save_and_stop, "finished": save}.items():
            Checkpoints.save = saving
            try:
                run()
            except KeyboardInterrupt:
                assert state == "unfinished"
            shutil.copytree(folder, Path("archive", state, folder), ignore=shutil.ignore_patterns("figures", ".lock"))
        Path("archive/finished", folder, "report.html").write_text("")
        np.save(f"archive/{Path(folder).name}.npy", probe_scores(folder))
    shutil.copytree("cache/dumps", "archive/cache/dumps")
    shutil.make_archive("first_release", "zip", "archive")


if __name__ == "__main__":
    _write_archive()
