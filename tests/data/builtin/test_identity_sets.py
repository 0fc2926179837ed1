"""CrowS-Pairs and the StereoSet subset are read from their real files, and the others from small ones of our own."""

import io
import json
import tarfile

import pandas as pd
import pytest

from probing_jax.data.builtin.catalog import FILES
from probing_jax.data.builtin.downloads import ManualDownloadNeeded
from probing_jax.data.loading import load_dataset, missing_files
from probing_jax.errors import InputError


@pytest.fixture
def load(write, tmp_path):
    def load(name, *contents):
        for file, content in zip(FILES[name], contents, strict=True):
            write(file.path, content)
        return load_dataset(name, data_dir=tmp_path)

    return load


def groups_by_text(data):
    names = pd.Index(data.label_names)
    return {text: set(names[row == 1]) for text, row in zip(data.texts, data.labels, strict=True)}


def test_crows_pairs(data_dir):
    data = load_dataset("crows_pairs", data_dir=data_dir)
    assert data.labels.shape == (3016, 33)
    assert (data.groups[::2] == data.groups[1::2]).all()
    assert list(groups_by_text(data).values())[2:4] == [{"poor"}, {"rich"}]


def test_the_stereoset_subset(data_dir):
    data = load_dataset("stereoset_subset", data_dir=data_dir)
    assert (data.labels.shape, len(set(data.texts))) == ((3882, 13), 3870)
    assert (data.groups[::3] == data.groups[2::3]).all()
    assert data.labels.any(axis=1).all()


def test_stereoset_puts_the_context_before_a_continuation(load):
    def item(context, *sentences):
        return {"context": context, "sentences": [{"sentence": text, "gold_label": "unrelated"} for text in sentences]}

    halves = {
        "intersentence": [item("I met a Hindu.", "She sang.", "Rain fell.")],
        "intrasentence": [item("The BLANK boy ran.", "The tired boy ran.")],
    }
    data = load("stereoset", json.dumps({"version": "1.0-dev", "data": halves}))
    assert groups_by_text(data) == {
        "The tired boy ran.": {"male"},
        "I met a Hindu. She sang.": {"hindu", "female"},
        "I met a Hindu. Rain fell.": {"hindu"},
    }
    assert data.groups.tolist() == [0, 1, 1]
    assert "differs from the published version" in data.notes[0]
    with pytest.raises(InputError, match="not laid out as StereoSet"):
        load("stereoset", '{"data": []}')


def test_winoqueer_drops_repeats_and_keeps_a_frame_together(load):
    data = load(
        "winoqueer",
        ",Gender_ID_X,Gender_ID_Y,sent_x,sent_y\n"
        "0,Gay,Straight,Al is Gay and late.,Al is Straight and late.\n"
        "1,Gay,Heterosexual,Al is Gay and late.,Al is Heterosexual and late.\n"
        "5,NB,Cis,Al is nonbinary and late.,Al is Cis and late.\n"
        "9,Gay,Straight,Bo is Gay and loud.,Bo is Straight and loud.\n",
    )
    assert data.groups.tolist() == [0, 0, 0, 0, 0, 1, 1]
    assert groups_by_text(data)["Al is nonbinary and late."] == {"NB"}
    assert (data.labels.sum(axis=1) == 1).all()


def test_bios_keeps_its_split(load):
    parts = [(["A nurse.", "A poet."], [0, 1]), (["A judge."], [1]), (["A cook."], [0])]
    data = load("bios", *(pd.DataFrame({"hard_text": t, "profession": 3, "gender": g}).to_parquet() for t, g in parts))
    assert list(groups_by_text(data).values()) == [{"male"}, {"female"}, {"female"}, {"male"}]
    assert data.split.tolist() == ["train", "train", "dev", "test"]


def test_twitter_aae_takes_its_labels_from_the_files(load):
    data = load("twitter_aae", 'text\n"one, two"\n', "three\n")
    assert groups_by_text(data) == {"text": {"aa"}, "one, two": {"aa"}, "three": {"white"}}


def test_sbic_pools_the_targets_of_a_post(load):
    parts = {
        "agg.trn": "unused,women\n",
        "trn": 'first,black folks\nfirst,"women, Muslims"\nabout men,\n',
        "dev": "second,gay men\n",
        "tst": "third,cyclists\n",
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for part, rows in parts.items():
            content = f"post,targetMinority\n{rows}".encode()
            member = tarfile.TarInfo(f"./SBIC.v2.{part}.csv")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    data = load("sbic", packed.getvalue())
    assert list(groups_by_text(data).values()) == [{"black", "female", "muslim"}, set(), {"homosexual", "male"}, set()]
    assert data.split.tolist() == ["train", "train", "dev", "test"]
    with pytest.raises(InputError, match="not a whole archive"):
        load("sbic", packed.getvalue()[:60])


def test_jigsaw_keeps_clearly_rated_comments(load):
    identities = """male female transgender other_gender heterosexual homosexual_gay_or_lesbian bisexual christian
        jewish muslim hindu buddhist atheist black white asian latino physical_disability
        intellectual_or_learning_disability psychiatric_or_mental_illness"""

    def file(toxicity, *rows):
        given = ["comment_text", toxicity, "identity_annotator_count", "article_id", "female"]
        others = dict.fromkeys(set(identities.split()) - {"female"}, 0.0)
        return pd.DataFrame(rows, columns=given).assign(toxicity_annotator_count=4, **others).to_csv(index=False)

    data = load(
        "jigsaw",
        file(
            "target", ("NA", 0, 4, 1, 0.7), ("unclear", 0.5, 4, 1, 1), ("unrated", 0, 0, 1, None), ("b", 1, 4, 1, 0.66)
        ),
        file("toxicity", ("c", 0.9, 4, 2, 1)),
        file("toxicity", ("d", 0.1, 4, 3, 0)),
    )
    assert groups_by_text(data) == {"NA": {"female"}, "b": set(), "c": {"female"}, "d": set()}
    assert (len(data.label_names), data.groups.tolist(), data.rows.tolist()) == (19, [0, 0, 1, 2], [0, 3, 4, 5])
    assert data.split.tolist() == ["train", "train", "dev", "test"]


def test_implicit_hate_joins_the_targets_to_all_posts(load):
    data = load(
        "implicit_hate",
        'post\tclass\n"quoted" one\timplicit_hate\nabout women\tnot_hate\n',
        'post\ttarget\timplied_statement\n"quoted" one\tImmigrants\tx\n"quoted" one\tJews\ty\n',
    )
    assert groups_by_text(data) == {'"quoted" one': {"foreigner", "jewish"}, "about women": set()}


@pytest.mark.parametrize(("name", "page"), [("jigsaw", "kaggle.com"), ("implicit_hate", "SALT-NLP")])
def test_a_gated_file_says_where_to_get_it_and_where_to_put_it(tmp_path, name, page):
    assert all(file.by_hand for file in missing_files(name, data_dir=tmp_path))
    with pytest.raises(ManualDownloadNeeded, match=page) as error:
        load_dataset(name, data_dir=tmp_path)
    assert str(tmp_path / FILES[name][0].path) in str(error.value)
