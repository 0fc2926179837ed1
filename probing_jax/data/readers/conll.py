"""CoNLL columns: a line for each word, with tabs or spaces between its cells, and an empty line after each sentence."""

import itertools
import re
import statistics
from collections.abc import Collection, Sequence

from probing_jax.data.readers.header import names_positions
from probing_jax.data.readers.table import WORD_NAMES, Table, name_key
from probing_jax.data.readers.treebanks import Block, is_treebank, read_treebank
from probing_jax.data.readers.words import are_sentences, in_sentences
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

_SUFFIX = re.compile(r"\.(\w*conll\w*|iob[12]?|bio(es)?|bmes)")
_MARK = re.compile(r"^(# ?(sent_id|text|global\.columns) ?=|-DOCSTART-)", re.MULTILINE)
_COMMENT = re.compile(r"#\s*[\w.\[\] -]+ = |# id |#(begin|end) ")
_ID = re.compile(r"\d+([-.]\d+)?")
_QUOTED = re.compile(r'"([^"]|"")+"')
_SAMPLE_CHARS = 2**16


def is_conll(suffix: str, text: str) -> bool:
    """Known by its name or its marks, or else by even lines of a word and its tags that fall into sentences.

    Tabs below a header are left to the reader of tables, which knows titles and quotes.
    """
    sample = text[:_SAMPLE_CHARS]
    if _SUFFIX.fullmatch(suffix) or (suffix != ".csv" and _MARK.search(sample)):
        return True
    blocks = [[line for _, line in block if not _COMMENT.match(line)] for block in _blocks(sample)]
    lines = [line for block in blocks for line in block]
    rows = [line.split() for line in lines]
    width = statistics.mode(list(map(len, rows)) or [0])
    if "\t" in sample:
        headed = any(_is_header(row, rows[i + 1 :], ()) for i, row in enumerate(rows[:5]))
        even = 0 if headed else sum(len(line.split()) == line.strip().count("\t") + 1 == width for line in lines)
    else:
        tagged = suffix != ".csv" and sum(row[-1][0].isupper() for row in rows) > len(rows) / 2
        even = sum(len(row) == width for row in rows) if tagged else 0
    if width < 2 or even <= 0.9 * len(rows):
        return False
    return are_sentences([row[0] for row in rows], [len(block) for block in blocks if block])


def read_conll(name: str, suffix: str, text: str, wanted: Collection[str], word_column: str | None) -> Table:
    """The table of words of a CoNLL file of any kind. Its columns are called 1, 2 and so on, unless it has a header."""
    blocks = _blocks(text.rstrip("\x1a"))
    if is_treebank(suffix, blocks):
        if word_column is not None and name_key(word_column) not in ("form", "word", "text"):
            raise InputError(f"{name} is CoNLL-U, whose words are its forms. Remove text_column (--text_column).")
        return read_treebank(name, blocks, wanted)
    sentences, given = _sentences(name, blocks)
    rows = [row for sentence in sentences for row in sentence]
    header = [str(i + 1) for i in range(len(rows[0][1]))]
    first = rows[0][1]
    if not names_positions(wanted, first, len(first)) and _is_header(first, [cells for _, cells in rows[1:]], wanted):
        header = sentences[0].pop(0)[1]
    if numbered := all(_ID.fullmatch(cells[0]) for sentence in sentences for _, cells in sentence):
        sentences = [[row for row in sentence if row[1][0].isdigit()] for sentence in sentences]
    rows, sizes = [row for sentence in sentences for row in sentence], list(map(len, sentences))
    columns: list[Sequence[str]] = [_unquoted([cells[i] for _, cells in rows]) for i in range(len(header))]
    table = Table(name, header, columns, [line for line, _ in rows])
    table.notes.append("Read as CoNLL columns, in which an empty line ends a sentence.")
    varied = [i for i, cells in enumerate(columns) if len(set(cells)) > 1 and not (numbered and i == 0)]
    word = _find_words(table, varied) if word_column is None else table.find(word_column, "text_column")
    table.tags = [header[i] for i in varied if i != word]
    return in_sentences(table, word, sizes, given)


def _blocks(text: str) -> list[Block]:
    lines = enumerate(re.split(r"\r*\n|\r", text.replace("\ufeff", "")), 1)
    return [list(block) for filled, block in itertools.groupby(lines, lambda line: bool(line[1].strip())) if filled]


def _sentences(name: str, blocks: list[Block]) -> tuple[list[list[tuple[int, list[str]]]], list[str | None]]:
    """Each sentence's lines as cells, and the text that a comment gives it. A word may be "#" or a hashtag."""
    plain = [line for block in blocks for _, line in block if not line.startswith(("#", "-DOCSTART-"))]
    if not plain:
        raise InputError(f"{name} has no words.")

    def by_spaces(line: str) -> list[str]:
        return re.split(r"[ \t]+", line.strip(" \t"))  # Other kinds of space may be words.

    width = statistics.mode(len(by_spaces(line)) for line in plain)
    sentences, given = [], []
    for block in blocks:
        rows, text = [], None
        for number, line in block:
            cells = by_spaces(line)
            if line.startswith("-DOCSTART-") or _COMMENT.match(line) or (line[0] == "#" and len(cells) != width):
                text = found[1] if (found := re.match(r"# ?text = (.*\S)", line)) else text
                continue
            if len(cells) != width:  # Between tabs, a cell may be empty or hold spaces.
                cells = [cell.strip() for cell in line.split("\t")]
            if len(cells) != width:
                raise InputError(
                    f"{name}, line {number} has {len(by_spaces(line))} cells, but the other words of this CoNLL file "
                    f"have {width}. Complete or remove the line, and put tabs around a word that holds a space."
                )
            rows.append((number, cells))
        if rows:
            sentences.append(rows)
            given.append(text)
    return sentences, given


def _is_header(first: list[str], below: list[list[str]], wanted: Collection[str]) -> bool:
    """A sentence may begin with "Word", but then its tag recurs below."""
    names = WORD_NAMES | {"text"} | {name_key(name) for name in wanted if not name.isdigit()}
    others = [i for i, cell in enumerate(first) if name_key(cell) not in WORD_NAMES | {"text"}]
    return bool(names & set(map(name_key, first))) and not any(first[i] in cells for cells in below for i in others)


def _unquoted(cells: list[str]) -> list[str]:
    """Spreadsheets and pandas put quotes around a cell that holds one, or around all. Other programs quote nothing."""
    if all(_QUOTED.fullmatch(cell) for cell in cells if '"' in cell):
        return [cell[1:-1].replace('""', '"') if '"' in cell else cell for cell in cells]
    return cells


def _find_words(table: Table, varied: Sequence[int]) -> int:
    """The column so called, or else the first, unless it holds ids or far fewer distinct values than another."""
    if named := [i for i, name in enumerate(table.header) if name_key(name) in WORD_NAMES | {"text"}]:
        return named[0]
    kinds = [len(set(table.columns[i])) for i in varied]
    if not varied or max(kinds) > 1.5 * kinds[0] or all(cell[-1:].isdigit() for cell in table.columns[varied[0]]):
        raise InputError(
            f"Cannot tell which column of {table.name} holds the words: {listed(table.header)}. "
            "Name it with text_column (--text_column)."
        )
    return varied[0]
