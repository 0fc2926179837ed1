"""Sizes past which input is refused. Each lies well above real use, so that it stops only mistakes."""

MAX_TEXT_CHARS = 1_000_000
MAX_FILE_BYTES = 4 * 2**30  # For tables, also once unpacked. Arrays of activations have no limit.
MAX_CELLS = 20_000_000  # In a sheet, counting the empty ones among the others.
MAX_SPAN_CHARS = 2**30  # In all texts together, where a text counts once for each of its spans.
MAX_NESTING = 32
MAX_LABELS = 10_000
MAX_TREE_WORDS = 1000  # In a sentence, whose cost is their square.
