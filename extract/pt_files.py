"""Reading a user's PyTorch file without running any code that it holds."""

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from probing_jax.errors import InputError


def convert(path: str, _tokenizer: object, _settings: object, target: str) -> dict[str, str]:
    """Writes the tensors of a .pt file, and its lists of numbers or strings, to the .npz file `target`."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} holds pickled Python objects, which can run code and are never opened, or it is damaged. Save "
            "only tensors, in lists or a dict. torch.from_numpy converts a NumPy array."
        ) from None
    except (RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        raise InputError(f"{path} is cut short or not a PyTorch file ({str(error)[:80]}). Save it again.") from None
    try:
        arrays = dict(_arrays(content, ""))
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{path} holds tensors that cannot be read ({str(error)[:80]}). Save plain ones.") from None
    if not arrays:
        raise InputError(
            f"{path} holds no tensor, list of like tensors or dict of those. Save one tensor [layers, examples, "
            'width], or a dict such as {"activations": x, "labels": y}.'
        )
    with zipfile.ZipFile(target, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name or 'array'}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return {}


def _arrays(value: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    """A list of matrices, and a dict of them by number, are layers. A list of vectors or numbers is examples."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach().to_dense()
        # NumPy has no bfloat16, and saves it as two raw bytes.
        yield name, tensor.view(torch.int16).numpy().view("V2") if tensor.dtype == torch.bfloat16 else tensor.numpy()
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _arrays(item, ".".join(filter(None, [name, f"layer_{key}" if str(key).isdigit() else str(key)])))
    elif isinstance(value, list | tuple) and value:
        if all(isinstance(item, torch.Tensor) and item.ndim > 1 for item in value):
            yield from _arrays(dict(enumerate(value)), name)
        elif all(isinstance(item, torch.Tensor) and item.shape == value[0].shape for item in value):
            yield from _arrays(torch.stack(value), name)
        elif all(isinstance(item, str) for item in value) or all(isinstance(item, int | float) for item in value):
            yield name, np.array(value)
