"""A careful script for images or clips, with nothing of ours: python -m benchmarks.media_peer MODEL FOLDER BATCH CSV

A DataLoader's worker decodes while the model runs. Clips are sorted by length, and padding stays out of their means.
It fits scikit-learn's logistic regression on every layer and five folds, with a process for each core.
"""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
import transformers
from PIL import Image
from torch.utils.data import DataLoader

C = 0.01
_RATE = 16_000


def load(name: str) -> tuple[Any, Any]:
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32).eval()
    if model.main_input_name == "pixel_values":
        return model, transformers.AutoImageProcessor.from_pretrained(name)
    return model, transformers.AutoFeatureExtractor.from_pretrained(name)


def _images(processor: Any, files: Sequence[Path]) -> dict[str, torch.Tensor]:
    pixels = processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")["pixel_values"]
    return {"pixel_values": pixels.contiguous(memory_format=torch.channels_last)}


def _clips(processor: Any, files: Sequence[Path]) -> dict[str, torch.Tensor]:
    clips = [soxr.resample(*soundfile.read(file, dtype="float32"), _RATE) for file in files]
    padding = "max_length" if hasattr(processor, "n_samples") else "longest"
    return dict(processor(clips, sampling_rate=_RATE, padding=padding, return_attention_mask=True, return_tensors="pt"))


@torch.inference_mode()
def layers(model: Any, processor: Any, files: Sequence[Path], batch: int) -> list[np.ndarray]:
    """Each layer's [examples, width]: the class token of a transformer for images, and else the mean."""
    are_images = model.main_input_name == "pixel_values"
    order = np.argsort([0 if are_images else soundfile.info(file).duration for file in files], kind="stable")
    prepare = partial(_images if are_images else _clips, processor)
    encoder = model.encoder if model.config.model_type == "whisper" else model
    found = []
    for inputs in DataLoader([files[i] for i in order], batch, collate_fn=prepare, num_workers=1):
        inputs = {name: values.to(model.device) for name, values in inputs.items()}
        states = encoder(**inputs, output_hidden_states=True).hidden_states[1:]
        if are_images:
            pooled = [state.mean((2, 3)) if state.ndim == 4 else state[:, 0].clone() for state in states]
        else:
            frames = model._get_feat_extract_output_lengths(inputs["attention_mask"].sum(1))[:, None]
            weights = (torch.arange(states[0].shape[1], device=model.device) < frames) / frames
            pooled = [torch.einsum("bt,btw->bw", weights, state) for state in states]
        found.append(pooled)
    return [torch.cat(layer).cpu().numpy()[np.argsort(order)] for layer in zip(*found, strict=True)]


def accuracy(x: np.ndarray, labels: Sequence[str]) -> float:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    probe = make_pipeline(StandardScaler(), LogisticRegression(C=C, max_iter=1000))
    return cross_val_score(probe, x, labels, cv=StratifiedKFold(5, shuffle=True, random_state=0)).mean()


def main(name: str, folder: str, batch: str, output: str) -> None:
    from joblib import Parallel, delayed

    files = sorted(Path(folder).glob("*/*"))
    model, processor = load(name)
    found = layers(model.to("cuda" if torch.cuda.is_available() else "cpu"), processor, files, int(batch))
    labels = [file.parent.name for file in files]
    np.savetxt(output, Parallel(n_jobs=-1)(delayed(accuracy)(x, labels) for x in found))


if __name__ == "__main__":
    main(*sys.argv[1:])
