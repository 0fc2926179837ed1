import pytest

from probing_jax.data.loading import load_dataset, load_texts
from probing_jax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")

QUIZ = {"question": ["2 + 2?", "A pet?", "1 + 9?"], "choices": [["4", "5"], ["oak", "elm", "cat"], ["9", "10"]]}
TEXTS = ["2 + 2? 4", "2 + 2? 5", "A pet? oak", "A pet? elm", "A pet? cat", "1 + 9? 9", "1 + 9? 10"]


@pytest.mark.parametrize("answers", [[0, 2, 1], ["A", "c", "(B)"], ["4", "cat", "10"], [[1, 0], [0, 0, 1], [0, 1]]])
def test_each_choice_is_an_example_in_its_questions_group(answers):
    data = load_dataset(QUIZ | {"answer": answers}, choice_column="choices")
    assert (data.texts, data.labels.tolist(), data.grouped) == (TEXTS, [1, 0, 0, 0, 1, 0, 1], True)
    assert data.groups.tolist() == data.rows.tolist() == [0, 0, 1, 1, 1, 2, 2]
    assert load_texts(QUIZ, choice_column="choices").texts == TEXTS


@pytest.mark.parametrize("field", ["choice", "choices", "text"])
def test_a_format_or_turns_name_the_choice(field):
    quiz = QUIZ | {"key": [0, 2, -1]}
    data = load_dataset(quiz, choice_column="choices", label_columns="key", text_format=f"{{question}}|{{{field}}}")
    assert data.texts == [text.replace("? ", "?|") for text in TEXTS[:5]]
    chats = load_dataset(quiz, choice_column="choices", label_columns="key", turn_columns=["question", field])
    assert chats.shown[1] == "user: 2 + 2?\nassistant: 5"


def test_choices_may_have_a_column_each_and_a_repeated_question_is_one_group(write):
    path = write("a.csv", "question,A,B,C,answer\nWho?,x,y,,B\nWhy?,p,q,r,A\nwho?,u,v,w,C\n")
    data = load_dataset(path, choice_column="A,B,C")
    assert (data.labels.tolist(), data.groups.tolist()) == ([0, 1, 1, 0, 0, 0, 0, 1], [0, 0, 1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("table", "options", "cause"),
    [
        (QUIZ | {"answer": [0, 2, 7]}, {}, "row 2: 'answer' holds 7, which names none of the 2"),
        (QUIZ | {"answer": [0, 2, 1]}, {"text_format": "{question}"}, "read the same"),
        (QUIZ | {"answer": [1, 3, 2]}, {}, "row 1.*counted from 0"),
        ({"question": list(map(str, range(30))), "choices": [list("xyz")] * 30, "answer": [1, 2] * 15}, {}, "from 1"),
        (QUIZ, {}, "names the right choice"),
        ({"question": ["a"], "choices": ["x or y"], "answer": [0]}, {}, "needs a list"),
        ({"question": ["a"], "choices": [["1", "0"]], "answer": [0]}, {}, "from 0 or the text of a choice"),
    ],
)
def test_unclear_choices_are_refused(table, options, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset(table, choice_column="choices", **options)


def test_the_position_of_an_answer_is_not_guessed_to_be_a_class():
    with pytest.raises(InputError, match="--choice_column=choices"):
        load_dataset(QUIZ | {"label": [0, 1, 1]})
