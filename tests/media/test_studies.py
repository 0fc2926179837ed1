"""Images and clips through the one driver: controls, heads, token probes, saved probes, scoring and the report."""

import base64
import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import soundfile
from PIL import Image

import extract
import probing_jax
from probing_jax.scores.storage import load_run
from tests.media.samples import clip_table, image_folder, picture, saved_model, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_figures")]


def embedded(page, kind):
    return [io.BytesIO(base64.b64decode(each)) for each in re.findall(rf'"data:{kind};base64,([^"]+)"', page)]


def test_a_folder_of_images_from_a_dry_run_to_scoring(command, tmp_path, monkeypatch):
    root = image_folder(tmp_path / "photos")
    (root / "red/3.png").rename(root / "plain/mislabelled.png")
    picture(1).resize((96, 80)).save(root / "plain/copy.jpg")
    model = saved_model(tmp_path / "tiny", "dinov2")
    flags = [f"--models={model}", "--datasets=photos/", "--probes=logistic", "--C=1", "--pooling=none", "--layers=0,2"]
    flags += ["--controls=baselines,untrained,shuffled", "--output_dir=out"]
    forecast = command(*flags, "--dry_run")
    assert "31 images" in forecast and "3 layers of width 16" in forecast
    command(*flags)

    run = load_run("out")
    [e] = run.real
    assert e.folds[e.texts.index("plain/copy.jpg")] == e.folds[e.texts.index("plain/1.png")]
    controls = pd.read_csv("out/controls.csv").groupby(["control", "probe"])["auroc"].mean()
    assert controls["baseline", "pixels"] > 0.85 and ("untrained", "logistic") in controls
    assert pd.read_csv("out/suspects.csv")["text"][0] == "plain/mislabelled.png"

    # A score on a patch is the probe's, so their mean is the held-out score.
    shaded = e.shaded[0]
    held_out = e.probes["logistic"].logits[0, list(e.layers).index(shaded.layer), shaded.row, 0]
    assert shaded.scores.mean() == pytest.approx(held_out, abs=1e-3)
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("<rect") == 16 * len(e.shaded)
    suspect = Image.open(embedded(page[page.index("Suspect labels: ") :], "image/jpeg")[0])
    assert np.abs(np.array(suspect, int) - Image.open(root / "plain/mislabelled.png")).mean() < 8

    new = image_folder(tmp_path / "new", 2, first_seed=50) / "red"
    command("--experiment=score", "--runs=out", f"--datasets={new}", "--layers=2", "--output_dir=scored")
    scores = pd.read_csv("scored/predictions.csv")
    x = extract.activations(model, sorted(new.iterdir()), pooling="none")
    np.testing.assert_allclose(scores["score"], probing_jax.load_probe("out", layer=2).decision_function(x), atol=1e-4)
    assert scores["text"].tolist() == ["0.png", "1.png"] and "<rect" in (tmp_path / "scored/shaded.html").read_text()

    # Neither the model nor the files are needed again.
    monkeypatch.setattr("extract.sharding.complete_dumps", None)
    assert "already holds this run" in command(*flags)
    picture(99).save(root / "red/0.png")
    assert "dataset photos" in command(*flags, status=2)
    shutil.rmtree(root)
    assert load_run("out").real[0].previews == e.previews


@pytest.mark.parametrize(("model_type", "patches"), [("resnet", 4), ("vit", 0)])
def test_a_default_run_draws_the_patches_of_a_mean_and_not_of_a_class_token(
    command, tmp_path, no_child, model_type, patches
):
    model, root = saved_model(tmp_path / "tiny", model_type), image_folder(tmp_path / "photos")
    command(f"--models={model}", "--datasets=photos/", "--probes=mass_mean", "--layers=1", "--output_dir=out")
    [e] = load_run("out").real
    page = (tmp_path / "out/report.html").read_text()
    assert bool(e.shaded) == bool(patches) == ("--pooling=first,mean" not in page)
    assert page.count("<rect") == patches * len(e.shaded)
    for each in e.shaded:
        assert each.scores.mean() == pytest.approx(e.probes["mass_mean"].logits[0, 0, each.row, 0], rel=1e-3)
    command("--experiment=score", "--runs=out", f"--datasets={root / 'red'}", "--output_dir=scored")
    assert (tmp_path / "scored/shaded.html").exists() == bool(patches)


def test_a_table_of_clips_by_head(command, tmp_path):
    flags = [f"--models={saved_model(tmp_path / 'tiny', 'wav2vec2')}", f"--datasets={clip_table(tmp_path / 'clips')}"]
    flags += ["--file_column=path", "--label_columns=pitch", "--group_column=speaker", "--probes=mass_mean"]
    command(*flags, "--site=heads", "--output_dir=out")
    [e] = load_run("out").real
    assert e.places[:3] == [(0, 0), (0, 1), (1, 0)] and len(set(zip(e.rows % 5, e.folds, strict=True))) == 5
    baselines = pd.read_csv("out/controls.csv").groupby("probe")["auroc"].mean()
    assert baselines["mel_spectrogram"] > 0.95 and baselines["duration"] < 0.8
    page = (tmp_path / "out/report.html").read_text()
    assert "media-src data:" in page
    assert [0.2 <= soundfile.info(clip).duration < 0.6 for clip in embedded(page, "audio/mpeg")[:10]] == [True] * 10


@pytest.mark.filterwarnings("ignore::probing_jax.errors.ProbingWarning")
def test_a_narrow_stage_is_probed_as_if_it_were_not_padded(tmp_path):
    data = probing_jax.load_dataset(image_folder(tmp_path))
    model, processor = tiny_model("resnet")
    x = extract.activations(model, data, processor, layers=[0])
    assert (x.shape[2], x.metadata.widths) == (20, [8])
    padded, own = (probing_jax.sweep(each, data, [probing_jax.Logistic(C=1.0)]) for each in (x, x[:, :, :8]))
    np.testing.assert_allclose(*(each._run.real[0].probes["logistic"].logits for each in (padded, own)), atol=0.01)


@pytest.mark.filterwarnings("ignore::probing_jax.errors.ProbingWarning")
def test_a_transfer_scores_no_resized_copy_of_a_training_image(tmp_path, no_child):
    def images(seeds, size):
        columns = {"image": [picture(seed, red=70 * (seed % 2)).resize(size) for seed in seeds]}
        return columns | {"label": [seed % 2 for seed in seeds], "split": ["train"] * 12 + ["test"] * 8}

    datasets = {"a": images(range(20), (48, 40)), "b": images([*range(30, 48), 0, 1], (96, 80))}
    model = saved_model(tmp_path, "siglip")
    result = probing_jax.study(models=[model], datasets=datasets, experiment="transfer", probes=["mass_mean"])
    [scored] = (e for e in result._run.real if (e.train, e.eval) == ("a", "b"))
    assert scored.rows.tolist() == list(range(12, 18))
