"""Made-up images and clips, and tiny random models of the real classes."""

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image

_BLOCKS = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 24}
_PATCHES = {**_BLOCKS, "image_size": 32, "patch_size": 8}
_WAVES = {
    **_BLOCKS,
    "conv_dim": (8, 8, 8),
    "conv_kernel": (10, 8, 8),
    "conv_stride": (5, 8, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
_TEXT = {**_BLOCKS, "num_hidden_layers": 1, "vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_STAGES = {"hidden_sizes": [8, 12, 20], "depths": [1, 2, 1]}
CONFIGS = {
    "vit": _PATCHES,
    "deit": _PATCHES,
    "dinov2": _PATCHES,
    "dinov2_with_registers": {**_PATCHES, "num_register_tokens": 2},
    "clip": {"vision_config": _PATCHES, "text_config": _TEXT, "projection_dim": 8},
    "clip_vision_model": _PATCHES,
    "siglip": {"vision_config": _PATCHES, "text_config": _TEXT},
    "siglip_vision_model": _PATCHES,
    "swin": {"image_size": 32, "patch_size": 2, "embed_dim": 4, "depths": [1, 2, 1], "num_heads": [1, 2, 2]}
    | {"window_size": 4},
    "resnet": {**_STAGES, "embedding_size": 4},
    "convnext": {**_STAGES, "num_stages": 3, "layer_scale_init_value": 1.0},
    "convnextv2": {**_STAGES, "num_stages": 3},
    "wav2vec2": _WAVES,
    "hubert": {**_WAVES, "feat_extract_norm": "layer", "do_stable_layer_norm": True},
    "wavlm": _WAVES,
    "whisper": {"d_model": 16, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
    | {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8, "max_target_positions": 4}
    | {"vocab_size": 9, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    | {"max_source_positions": 50, "begin_suppress_tokens": None},
}


def tiny_model(model_type, **changes):
    """The model and its processor. Images are cropped to their middle, and Whisper pads to one second."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type] | changes)
    model = transformers.AutoModel.from_config(config).eval()
    with torch.no_grad():  # Biases and norms start as no change, which would hide what padding does to them.
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    if model_type == "whisper":
        return model, transformers.WhisperFeatureExtractor(chunk_length=1)
    if "conv_dim" in CONFIGS[model_type]:
        return model, transformers.Wav2Vec2FeatureExtractor()
    return model, transformers.BitImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})


def saved_model(folder, model_type):
    for part in tiny_model(model_type):
        part.save_pretrained(folder)
    return str(folder)


def picture(seed, size=(48, 40), red=0):
    """Smooth blobs, as a photograph has."""
    blobs = np.random.default_rng(seed).integers(0, 180, (7, 7, 3)) + np.array([red, 0, 0])
    return Image.fromarray(blobs.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def melody(seed, seconds=0.3, rate=16_000, pitch=1.0):
    """The same sound at any rate: tones below 3 kHz, each of which swells and fades."""
    rng, t = np.random.default_rng(seed), np.arange(round(seconds * rate))[:, None] / rate
    swells = np.exp(-(((t / seconds - rng.uniform(0.2, 0.8, 12)) / 0.07) ** 2))
    return (0.1 * swells * np.sin(2 * np.pi * pitch * rng.uniform(200, 3000, 12) * t)).sum(axis=1).astype(np.float32)


def image_folder(root, each=15, first_seed=0):
    for label, red in (("plain", 0), ("red", 70)):
        (root / label).mkdir(parents=True)
        for i in range(each):
            picture(first_seed + 100 * red + i, red=red).save(root / label / f"{i}.png")
    return root


def clip_table(root, count=30):
    """Low and high clips of several lengths, by five speakers."""
    root.mkdir(parents=True, exist_ok=True)
    lines = ["path,pitch,speaker,text"]
    for i in range(count):
        soundfile.write(root / f"{i}.wav", melody(i, 0.2 + i / 100, 8000, (0.3, 1)[i % 2]), 8000)
        lines.append(f"{i}.wav,{('low', 'high')[i % 2]},s{i % 5},hello")
    (root / "clips.csv").write_text("\n".join(lines))
    return root / "clips.csv"
