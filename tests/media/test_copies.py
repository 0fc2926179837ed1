"""The same image or clip at another size or rate, or in another format, is never on both sides of a split."""

import numpy as np
import pytest
import soundfile
from PIL import Image
from sklearn.datasets import load_digits

import probing_jax
from probing_jax.activations.aligned import Aligned
from probing_jax.copies.guard import LeakGuard, copies_across
from tests.media.samples import melody, picture

ORIGINALS = 30


def with_copies(folder, kind):
    """Example i + 30 is a copy of example i, for the first four."""
    if kind == "image":
        originals = [picture(seed, (160, 120)) for seed in range(ORIGINALS)]
        copies = [folder / name for name in ("small.png", "poor.jpg", "large.webp", "grey.jpg")]
        originals[0].resize((50, 38)).save(copies[0])
        originals[1].save(copies[1], quality=25)
        originals[2].resize((800, 600)).save(copies[2])
        originals[3].convert("L").resize((100, 100)).save(copies[3])
    else:
        originals = [(melody(seed), 16_000) for seed in range(ORIGINALS)]
        copies = [folder / name for name in ("phone.wav", "lossy.mp3", "quiet.ogg", "padded.flac")]
        soundfile.write(copies[0], melody(0, rate=8000), 8000, "ULAW")
        soundfile.write(copies[1], melody(1, rate=44_100), 44_100)
        soundfile.write(copies[2], 0.3 * melody(2), 16_000)
        soundfile.write(copies[3], np.pad(melody(3), (500, 900)), 16_000)
    return probing_jax.load_dataset([*originals, *copies]).with_labels(np.arange(ORIGINALS + 4) % 2)


def guard_of(data):
    guard = LeakGuard(data, 0.2, True)
    guard.observe(Aligned.of(np.zeros((1, len(data), 4))))
    return guard


@pytest.mark.parametrize("kind", ["image", "clip"])
def test_copies_share_a_group_and_nothing_else_does(tmp_path, kind):
    data, expected = with_copies(tmp_path, kind), [*range(ORIGINALS), 0, 1, 2, 3]
    guarded = guard_of(data).guarded(near=True)
    assert guarded.together.tolist() == expected
    # Where the folds are given, and between datasets, a test row's copies are not trained on.
    assert guard_of(data).guarded(near=False, regroup=False).identical.tolist() == expected
    assert copies_across([data.take(range(ORIGINALS)), data.take(range(ORIGINALS, 34))], []).tolist() == expected


def test_a_crowd_of_alike_images_and_blank_ones_are_no_copies():
    digits = load_digits()
    images = [Image.fromarray((15 * each).astype(np.uint8)) for each in digits.images[:300]]
    images += [Image.new("L", (8, 8), shade) for shade in (0, 90, 255)]
    data = probing_jax.load_dataset(images).with_labels([*digits.target[:300], 0, 1, 2])
    assert guard_of(data).guarded(near=False) is data
    together = guard_of(data).guarded(near=True).together
    assert len(set(together)) > 0.85 * len(data) and len(set(together[-3:])) == 3
