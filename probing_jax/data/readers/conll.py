"""CoNLL columns: a line for each word, with tabs or spaces between its cells, and an empty line after each sentence."""

import itertools
import re
from collections.abc import Sequence

from probing_jax.data.readers.options import ColumnOptions
from probing_jax.data.readers.table import WORD_NAMES, Table, name_key
from probing_jax.data.readers.treebanks import Block, read_treebank
from probing_jax.data.readers.words import in_sentences
from probing_jax.errors import InputError

_SUFFIX = re.compile(r"\.(\w*conll\w*|iob[12]?|bio(es)?|bmes)")
_MARK = re.compile(r"^(# ?(sent_id|text|global\.columns) ?=|-DOCSTART-)", re.MULTILINE)
_LAST_WORD = re.compile(r"^[.!?][ \t]+\S.*\n\s*\n", re.MULTILINE)
_TEN_FIELDS = re.compile(r"^(1(\t[^\t\n]+){9}$|# global\.columns)", re.MULTILINE)
_COMMENT = re.compile(r"#\s*[\w.\[\] -]+ = |# id |#(begin|end) |-DOCSTART-")
_QUOTED = re.compile(r'"([^"]|"")+"')


def is_conll(suffix: str, text: str) -> bool:
    """Known by its name, by its marks, or by sentences whose last line is a full stop with its tags."""
    sample = text[: 2**16]
    stops = 2 * len(_LAST_WORD.findall(sample)) > len(re.findall(r"\n\s*\n", sample))
    return bool(_SUFFIX.fullmatch(suffix) or (suffix != ".csv" and (stops or _MARK.search(sample))))


def read_conll(name: str, suffix: str, text: str, options: ColumnOptions) -> Table:
    """The table of words of a CoNLL file of any kind. Its columns are called 1, 2 and so on, unless it has a header."""
    lines = enumerate(re.split(r"\r*\n|\r", text.replace("\ufeff", "")), 1)
    blocks = [list(block) for filled, block in itertools.groupby(lines, lambda line: bool(line[1].strip())) if filled]
    if suffix == ".conllu" or _TEN_FIELDS.search(text[: 2**16]):
        return read_treebank(name, blocks, options)
    wanted, word_column = options.names, options.text_column
    sentences = [[(number, _split(line)) for number, line in block if not _COMMENT.match(line)] for block in blocks]
    rows = [row for sentence in sentences for row in sentence]
    if not rows:
        raise InputError(f"{name} has no words.")
    first = rows[0][1]
    if uneven := [(number, cells) for number, cells in rows if len(cells) != len(first)]:
        raise InputError(
            f"{name}, line {uneven[0][0]} has {len(uneven[0][1])} cells, but the first line of this CoNLL file has "
            f"{len(first)}. Complete or remove the line, and put tabs around a word that holds a space."
        )
    header = [str(i + 1) for i in range(len(first))]
    names = set() if wanted and set(wanted) <= set(header) else WORD_NAMES | {"text", *map(name_key, wanted)}
    # A sentence may begin with "Word", but then its tag recurs below.
    if names & set(map(name_key, first)) and not any(cells[-1] == first[-1] for _, cells in rows[1:]):
        header = rows.pop(0)[1]
        next(filter(None, sentences)).pop(0)
    columns = [_unquoted([cells[i] for _, cells in rows]) for i in range(len(header))]
    table = Table(name, header, columns, [number for number, _ in rows])
    table.notes.append("Read as CoNLL columns, in which an empty line ends a sentence.")
    kinds = [len(set(cells)) for cells in columns]
    numbered = all(cell[:1].isdigit() for cell in columns[0])
    word = table.find(word_column, "text_column") if word_column else next(iter(table.named(WORD_NAMES)), 0)
    if word_column is None and word == 0 and (numbered or max(kinds) > 1.5 * kinds[0]):
        raise InputError(
            f"Cannot tell which column of {name} holds the words. Name it with text_column (--text_column)."
        )
    if numbered and word and not all(map(str.isdigit, columns[0])):
        raise InputError(f"{name} has ranges or empty nodes, which are no words. Remove them, or save it as CoNLL-U.")
    table.tags = [header[i] for i in range(numbered, len(header)) if kinds[i] > 1 and i != word]
    return in_sentences(table, word, list(map(len, sentences)), list(map(_text, blocks)))


def _split(line: str) -> list[str]:
    return re.split(r" *\t *" if "\t" in line else " +", line.strip(" "))  # Other kinds of space may be words.


def _unquoted(cells: list[str]) -> Sequence[str]:
    """Spreadsheets and pandas put quotes around a cell that holds one, or around all. Other programs quote nothing."""
    if all(_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
        return [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells]
    return cells


def _text(block: Block) -> str | None:
    return next((line.removeprefix("# text = ") for _, line in block if line.startswith("# text = ")), None)
