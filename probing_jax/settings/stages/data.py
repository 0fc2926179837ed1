"""How files become datasets."""

from collections.abc import Sequence
from dataclasses import dataclass

from probing_jax.data.task_names import TASKS
from probing_jax.settings import kinds
from probing_jax.settings.fields import Settings, flag

COLUMNS = ("text_column", "label_columns", "group_column", "split_column", "file_column", "task", "positive", "sheet")
LAYOUTS = ("span_column", "second_span_column", "turn_columns", "text_format", "pair_columns", "choice_column")
FOR_TEXTS = ("text_column", "file_column", "group_column", "sheet", *LAYOUTS)  # For examples without labels.


@dataclass(frozen=True, kw_only=True, eq=False)
class DataSettings(Settings):
    """How files become datasets."""

    title = "Your files"

    text_column: str | None = flag(kinds.NAME, "The column of texts, where it is not obvious.", key=True)
    label_columns: Sequence[str] = flag(kinds.NAMES, "The columns of labels, where they are not obvious.", (), key=True)
    group_column: str | None = flag(
        kinds.NAME,
        "Rows with the same value here share a fold. By default a column called group; none for no column.",
        key=True,
    )
    span_column: str | None = flag(kinds.JOINED, "Holds the part of each text to read; or START,END, two of offsets.")
    second_span_column: str | None = flag(kinds.JOINED, "The same for a second part; on a treebank, head.")
    turn_columns: Sequence[str] = flag(kinds.NAMES, "The turns of a conversation: user, assistant, user and so on.", ())
    text_format: str | None = flag(kinds.TEXT, "Builds each text from columns, as in Q: {question} A: {answer}.")
    pair_columns: Sequence[str] = flag(kinds.NAMES, "The negative and the positive text of a contrast pair.", ())
    choice_column: str | None = flag(kinds.NAME, "A list of choices, each of which becomes an example.")
    file_column: str | None = flag(
        kinds.NAME, "Names each example's file: an image, a clip, or one in a folder of --activations."
    )
    layer_ids: Sequence[str] = flag(kinds.NAMES, "The numbers of the layers in --activations; by default 0, 1, ...", ())
    class_files: Sequence[str] = flag(kinds.TEXTS, "One file of texts for each class, the negative first.", ())
    split_column: str | None = flag(kinds.NAME, "Says train, dev or test, for a transfer and for --folds=official.")
    slice_columns: Sequence[str] = flag(kinds.NAMES, "Scores are also given for each value of these columns.", ())
    keep_columns: Sequence[str] = flag(kinds.NAMES, "Columns, such as an id, to carry into the tables of examples.", ())
    task: str | None = flag(kinds.choice(*TASKS), "Where the labels do not show it; tree for a treebank's heads.")
    positive: str | None = flag(kinds.NAME, "The positive class.")
    sheet: str | None = flag(kinds.NAME, "The sheet of a workbook.")
    deduplicate: bool = flag(
        kinds.SWITCH, "Keep one copy of each text, and none of a text with conflicting labels.", False
    )
    lexicon: str | None = flag(kinds.TEXT, "Identity groups and their terms, in place of the shipped lexicon.")
    group_table: str | None = flag(
        kinds.TEXT, "Matches identity groups across datasets, in place of the shipped table."
    )
    data_dir: str | None = flag(kinds.TEXT, "Where the built-in datasets lie; missing ones are downloaded.", local=True)
