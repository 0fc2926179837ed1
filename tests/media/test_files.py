"""Images and clips as people have them."""

import io
import struct
import sys
import zlib

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import probing_jax
from probing_jax.data.joining import join
from probing_jax.data.loading import load_texts
from probing_jax.errors import InputError
from tests.media.samples import clip_table, image_folder, melody, picture

CLEAN = picture(0)
GREY = CLEAN.convert("L")
FEW_COLOURS = CLEAN.quantize(64)


def turned(orientation, how):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return CLEAN.transpose(how), {"exif": exif}


def half_hidden():
    image, white = CLEAN.convert("RGBA"), CLEAN.copy()
    image.paste((9, 9, 9, 0), (0, 0, 20, 40))
    white.paste("white", (0, 0, 20, 40))
    return image, {}, white


@pytest.mark.parametrize(
    ("name", "image", "options", "clean", "tolerance"),
    [
        ("grey.PNG", GREY, {}, GREY, 0),
        ("grey_alpha.png", GREY.convert("LA"), {}, GREY, 0),
        ("opaque.png", CLEAN.convert("RGBA"), {}, CLEAN, 0),
        ("transparent.png", *half_hidden(), 0),
        ("palette.gif", FEW_COLOURS, {}, FEW_COLOURS, 0),
        ("cmyk.tif", CLEAN.convert("CMYK"), {}, CLEAN, 0),
        ("cmyk.JPG", CLEAN.convert("CMYK"), {"quality": 100}, CLEAN, 3),
        *((f"deep.{s}", Image.fromarray(np.array(GREY, np.uint16) * 257), {}, GREY, 0) for s in ("png", "tif", "pgm")),
        ("floats.tiff", Image.fromarray(np.array(GREY, np.float32) / 255), {}, GREY, 0),
        (
            "phone.jpeg",
            (t := turned(6, Image.Transpose.ROTATE_90))[0],
            t[1] | {"quality": 100, "subsampling": 0},
            CLEAN,
            4,
        ),
        ("mirror.png", *turned(2, Image.Transpose.FLIP_LEFT_RIGHT), CLEAN, 0),
        ("scan.tif", *turned(8, Image.Transpose.ROTATE_270), CLEAN, 0),
        ("lossless.webp", CLEAN, {"lossless": True}, CLEAN, 0),
        ("misnamed.jpg", CLEAN, {"format": "PNG"}, CLEAN, 0),
    ],
)
def test_an_image_gives_what_its_clean_equivalent_gives(tmp_path, name, image, options, clean, tolerance):
    image.save(tmp_path / name, **options)
    with Image.open(tmp_path / name) as opened:
        both = probing_jax.load_dataset([tmp_path / name, opened]).media
    for media in both:
        assert media.size == clean.size
        np.testing.assert_allclose(np.array(media.open(), int), np.array(clean.convert("RGB"), int), atol=tolerance)


@pytest.mark.parametrize(
    ("name", "rate", "channels", "subtype", "tolerance"),
    [
        ("plain.WAV", 16_000, 1, "PCM_16", 1e-4),
        ("stereo.wav", 44_100, 2, "PCM_24", 1e-3),
        ("phone.wav", 8000, 1, "ULAW", 1e-2),
        ("odd.flac", 11_025, 2, "PCM_16", 1e-3),
        ("studio.aiff", 96_000, 6, "FLOAT", 1e-3),
        ("lossy.mp3", 44_100, 2, None, 3e-2),
    ],
)
def test_a_clip_gives_what_its_clean_equivalent_gives(tmp_path, name, rate, channels, subtype, tolerance):
    sides = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    samples = np.outer(melody(0, 0.4, rate), sides)
    soundfile.write(tmp_path / name, samples, rate, subtype)
    whole_numbers = (samples * 2**15).round().astype(np.int16)
    forms = [tmp_path / name, (samples.T, rate), (whole_numbers, rate), {"array": samples, "sampling_rate": rate}]
    for media in probing_jax.load_dataset(forms).media:
        np.testing.assert_allclose(media.open().at(16_000), melody(0, 0.4), atol=tolerance)


def test_a_folder_for_each_class_with_what_systems_leave_in_it(tmp_path):
    clean = probing_jax.load_dataset(image_folder(tmp_path / "clean", 3))
    assert (clean.unit, clean.classes, clean.labels.tolist()) == ("image", ("plain", "red"), [0, 0, 0, 1, 1, 1])
    assert (clean.shown[3], clean.files[3]) == ("red/0.png", str(tmp_path / "clean/red/0.png"))
    root = image_folder(tmp_path / "unpacked/images", 3)
    for junk in (".DS_Store", "red/Thumbs.db", "red/._0.png", "../__MACOSX/red/0.png", ".git/a.png", "LICENSE"):
        (root / junk).parent.mkdir(parents=True, exist_ok=True)
        (root / junk).write_text("junk")
    (root / "red/0.png").rename(root / "red/0.PNG")
    (root / "red/loop").symlink_to(root)
    data = probing_jax.load_dataset(f"{root.parent}/")
    assert data.fingerprint == clean.fingerprint
    assert "Passed over as neither image nor clip: 'images/LICENSE'." in data.notes
    picture(9).save(root / "red/1.png")
    assert probing_jax.load_dataset(root).fingerprint != clean.fingerprint
    (root / "red/loop").unlink()
    assert probing_jax.load_dataset(root / "red").task == "unlabelled"
    assert len(load_texts(root / "red")) == 3 and load_texts(root).classes == ("plain", "red")


def test_folders_give_the_split_and_numbered_classes(tmp_path):
    for seed, path in enumerate(f"{part}/{label}/a" for part in ("Train", "val") for label in (10, 2, 7)):
        (tmp_path / path).mkdir(parents=True)
        picture(seed).save(tmp_path / path / "x.jpg")
    data = probing_jax.load_dataset(tmp_path)
    assert (data.classes, data.split.tolist()) == (("2", "7", "10"), ["train"] * 3 + ["dev"] * 3)
    assert data.columns["folder"][0] == "Train/10/a"
    assert probing_jax.load_dataset(tmp_path, task="regression").labels.tolist() == [10, 2, 7] * 2
    picture(9).save(tmp_path / "stray.png")
    with pytest.raises(InputError, match="parts of a split, and also"):
        probing_jax.load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("folders", "split"),
    [
        ("test/Cat test/dog train/cat train/dog", True),
        ("seg_test/cat seg_test/dog seg_train/cat seg_train/dog", True),
        ("test/test/cat test/test/dog train/train/cat train/train/dog", True),
        ("cat/test_tube dog/a cat/b dog/train", False),
        ("bus/a train_station/a bus/b train_station/b", False),
    ],
)
def test_no_part_of_a_split_is_taken_for_a_class(tmp_path, folders, split):
    for seed, folder in enumerate(folders.split()):
        (tmp_path / folder).mkdir(parents=True)
        picture(seed).save(tmp_path / folder / f"{seed % 2}.png")
    data = probing_jax.load_dataset(tmp_path)
    assert data.labels.tolist() == [int(path[-5]) for path in data.files]
    assert data.split.tolist() == ["test", "test", "train", "train"] if split else data.split is None


def test_a_table_of_clips_is_not_grouped_by_its_transcripts(tmp_path):
    table = clip_table(tmp_path, 10)
    data = probing_jax.load_dataset(table, file_column="path", label_columns="pitch")
    assert (data.unit, data.texts, len(set(data.groups)), data.shown[2]) == ("clip", [], 10, "2.wav")
    assert data.take([4]).media[0].path == data.files[4] == str(tmp_path / "4.wav")
    (tmp_path / "3.wav").unlink()
    with pytest.raises(InputError, match=r"no file .*3\.wav"):
        probing_jax.load_dataset(table, file_column="path", label_columns="pitch")


def test_objects_in_memory_and_parquet(tmp_path):
    images, labels = [picture(seed) for seed in range(4)], ["a", "b"] * 2
    stored = []
    for image in images:
        image.save(stream := io.BytesIO(), "PNG")
        stored.append({"bytes": stream.getvalue(), "path": "x.png"})
    pd.DataFrame({"image": stored, "label": labels}).to_parquet(tmp_path / "hub.parquet")
    for source in (
        {"image": images, "label": labels},
        pd.DataFrame({"photo": [np.array(image) for image in images], "label": labels}),
        [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)],
        list(zip(images, labels, strict=True)),
        tmp_path / "hub.parquet",
    ):
        data = probing_jax.load_dataset(source)
        assert data.labels.tolist() == [0, 1, 0, 1]
        assert np.array_equal(data.media[2].open(), images[2])
    texts = probing_jax.load_dataset({"image": images, "text": list("wxyz"), "label": labels}, text_column="text")
    assert texts.media is None and texts.texts == list("wxyz")
    with pytest.raises(InputError, match="Choose one with file_column"):
        probing_jax.load_dataset({"left": images, "right": images, "label": labels})
    with pytest.raises(InputError, match=r"must be \(samples, rate\)"):
        probing_jax.load_dataset([(melody(0), 0)])


def test_hugging_face_columns(tmp_path):
    datasets = pytest.importorskip("datasets")
    clip_table(tmp_path, 4)
    columns = {"image": [picture(seed) for seed in range(4)], "audio": [str(tmp_path / f"{i}.wav") for i in range(4)]}
    features = {
        "image": datasets.Image(),
        "audio": datasets.Value("string"),
        "label": datasets.ClassLabel(names=["a", "b"]),
    }
    table = datasets.Dataset.from_dict(columns | {"label": [0, 1, 1, 0]}, datasets.Features(features))
    table = table.cast_column("audio", datasets.Audio()).select([3, 2, 1, 0])
    images = probing_jax.load_dataset(table, file_column="image")
    assert images.classes == ("a", "b") and np.array_equal(images.media[0].open(), picture(3))
    table = table.remove_columns("image")
    clips = probing_jax.load_dataset(datasets.DatasetDict(train=table.select([0, 1]), test=table.select([2, 3])))
    assert (clips.unit, clips.split[2], clips.files[0]) == ("clip", "test", columns["audio"][3])
    assert "torchcodec" not in sys.modules


def test_images_that_use_few_of_their_16_bits_are_warned_of():
    with pytest.warns(UserWarning, match="nearly black"):
        probing_jax.load_dataset([Image.fromarray(np.array(GREY, np.uint16) * 16)])


def png_header(width, height):
    """Of an image that is not there, so that only a refusal by the header can name its size."""
    fields = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + fields + struct.pack(">I", zlib.crc32(fields)) + b"\0\0\0\0IDAT"


def encoded(save):
    save(stream := io.BytesIO())
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "cannot be decoded .it is empty"),
        (b"<html>Not found</html>", "cannot be decoded"),
        (encoded(lambda stream: picture(0, (400, 400)).save(stream, "JPEG"))[:-2000], "cannot be decoded .*truncated"),
        (png_header(9000, 9000), "has 9,000 x 9,000 pixels"),
        (png_header(50_000, 50_000), "has more than the limit"),
        (png_header(1, 5000), "has 1 x 5,000 pixels"),
        (encoded(lambda s: Image.fromarray(np.full((4, 4), 900, "f4")).save(s, "TIFF")), "has values from 900"),
        (encoded(lambda s: Image.fromarray(np.full((4, 4), 200, "i4")).save(s, "TIFF")), "has values from 200"),
        (encoded(lambda s: soundfile.write(s, np.zeros(7000), 10, format="WAV")), "lasts 700 s"),
        (encoded(lambda s: soundfile.write(s, np.zeros(0), 8000, format="WAV")), "holds no samples"),
        (encoded(lambda s: soundfile.write(s, [np.nan], 8000, "FLOAT", format="WAV")), "holds NaN"),
        (encoded(lambda s: soundfile.write(s, [9e3], 8000, "FLOAT", format="WAV")), "has samples of up to 9,000"),
        (encoded(lambda s: soundfile.write(s, melody(0), 8000, format="WAV")), "is a clip"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_as_the_dataset_loads(tmp_path, content, message):
    (image_folder(tmp_path, 2) / "red/bad.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"red/bad\.png {message}"):
        probing_jax.load_dataset(tmp_path)


def test_identical_files_share_a_group_and_may_be_left_out(tmp_path):
    root = image_folder(tmp_path, 3)
    (root / "red/copy.png").write_bytes((root / "red/0.png").read_bytes())
    (root / "red/wrong.png").write_bytes((root / "plain/1.png").read_bytes())
    with pytest.warns(UserWarning, match=r"2 of 8 rows .* another label \(the first is plain/1\.png"):
        assert probing_jax.load_dataset(root).groups.tolist() == [0, 1, 2, 3, 4, 5, 3, 1]
    assert len(probing_jax.load_dataset(root, deduplicate=True)) == 5
    both = join("both", {"a": probing_jax.load_dataset(root / "red"), "b": probing_jax.load_dataset(root / "plain")})
    assert (both.unit, len(both), len(set(both.groups))) == ("image", 8, 6)
