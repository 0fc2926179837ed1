"""A model's architecture with seeded random weights, as a control for what training adds."""

from copy import deepcopy

import torch
from transformers import PreTrainedModel

from extract.quantized import quantizer
from probing_jax.activations.extraction import Extraction


def untrained(like: PreTrainedModel, settings: Extraction) -> PreTrainedModel:
    """A new model of the class and config of `like`, which needs no weights, placed as the settings say.

    The weights are drawn on the CPU, so that a seed gives the same model on any device.
    """
    config, dtype = deepcopy(like.config), getattr(torch, settings.weights_dtype)
    vars(config).pop("quantization_config", None)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.untrained or 0)
        with torch.device("cpu"):
            weights = type(like)._from_config(config, dtype=dtype).state_dict()
        options = {"dtype": dtype, "device_map": settings.device_map, **quantizer(settings)}
        return type(like).from_pretrained(None, config=config, state_dict=weights, **options)
