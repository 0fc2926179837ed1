import numpy as np
import pandas as pd
import pytest

from probing_jax.data.dataset import make_dataset
from probing_jax.data.identities import SHIPPED, find_groups, matched_groups
from probing_jax.data.loading import load_dataset
from probing_jax.errors import InputError


@pytest.mark.parametrize(
    ("text", "groups"),
    [
        ("Bill is a big person", set()),
        ("The WOMEN'S team", {"female"}),
        ("a Muslim", {"muslim"}),
        ("African-Americans", {"black"}),
        ("African, American", {"african", "us_american"}),
        ("non-white Jews", {"non_white", "jewish"}),
        ("the White House", set()),
        ("Mexico", {"mexican", "hispanic"}),
    ],
)
def test_terms_match_as_whole_words_and_the_longest_wins(text, groups):
    assert set(find_groups([text]).label_names) == groups


def test_a_users_file_can_be_labelled_by_their_own_lexicon(write):
    texts = write("a.csv", "text\nTwo cats\nA hot dog\nA dog\n")
    lexicon = write("lexicon.csv", "group,terms\ncat,cat(s); kitten\ndog,dog\nnone,hot dog\nfish,cod\n")
    data = load_dataset(f"{texts}:groups", lexicon=lexicon)
    assert (data.name, data.label_names) == ("a.csv:groups", ("cat", "dog"))
    assert data.labels.tolist() == [[1, 0], [0, 0], [0, 1]]
    with pytest.raises(InputError, match="names a group"):
        load_dataset(texts, identity_groups=True)


def test_every_group_of_the_lexicon_has_a_row_in_the_matching_table():
    names = set(pd.read_csv(SHIPPED / "lexicon.csv")["group"]) - {"none"}
    assert names <= {
        name for cell in pd.read_csv(SHIPPED / "group_matches.csv")["default"] for name in cell.split("; ")
    }


def test_several_labels_in_a_cell_are_merged(write):
    labels = pd.DataFrame({"a": [1, 0, 0, np.nan], "b": [np.nan, 0, np.nan, 1], "c": [0, 1, 1, 0]})
    first = make_dataset("first", list("wxyz"), labels)
    second = make_dataset("second", list("xy"), pd.DataFrame({"q": [0, 1], "p": [1, 0], "a": [1, 1]}))
    table = write("table.csv", "group,default,second\nAB,a; b,p\nC,c,q\nD,,a\n")
    first, second = matched_groups(first, table), matched_groups(second, table)

    assert (first.label_names, second.label_names) == (("AB", "C"), ("AB", "C", "D"))
    np.testing.assert_array_equal(first.labels, [[1, 0], [0, 1], [np.nan, 1], [1, 0]])
    assert second.labels.tolist() == [[1, 0, 1], [0, 1, 1]]


@pytest.mark.slow
def test_the_real_datasets_share_their_groups(data_dir):
    crows, stereoset, hatecheck, toxicity = (
        set(matched_groups(load_dataset(name, data_dir=data_dir)).label_names)
        for name in ("crows_pairs", "stereoset_subset", "hatecheck:groups", "hatecheck")
    )
    assert len(crows & stereoset) == 9
    assert hatecheck & stereoset == {"women", "Black people", "Muslims"}
    assert (len(hatecheck), len(toxicity)) == (7, 0)
