"""The column whose rows share a fold: the one that the user names, or else one called "group"."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from probing_jax.data.cleaning import RawData
from probing_jax.data.groups import link
from probing_jax.data.readers.table import GROUP_NAMES, is_blank, name_key
from probing_jax.errors import InputError
from probing_jax.support.phrases import listed

NO_GROUPS = "none"  # As `group_column`, it turns off the search for one.
_FEW_IDS = 8
_FEW_NAMES = 20


def group_keys(cells: Iterable[object]) -> list[str | None]:
    """The cells as keys, with None for an empty one. Letter case, surrounding space and a full stop do not count."""
    keys = ("" if is_blank(cell) else unicodedata.normalize("NFKC", str(cell)).strip().casefold() for cell in cells)
    return [re.sub(r"^(\d+)\.0$", r"\1", key).removesuffix(".") or None for key in keys]


def find_row_groups(source: str, rows: RawData) -> None:
    """Ties the rows together by a column called "group", unless its values are all the same or all different."""
    for name, cells in rows.columns.items():
        if name_key(name) not in GROUP_NAMES:
            continue
        sizes = Counter(filter(None, group_keys(cells)))
        if not 1 < len(sizes) < sizes.total():
            continue
        # The inverse Simpson index, so that a tail of rare values does not hide a few large ones.
        count = sizes.total() ** 2 / sum(size**2 for size in sizes.values())
        has_ids = any(map(str.isdigit, "".join(sizes)))
        if count <= (_FEW_IDS if has_ids else _FEW_NAMES):
            raise InputError(
                f"{name!r} in {source} has a few values, each in a large share of the rows: {listed(sizes, 6)}. If "
                f"rows with one value must share a fold, as templates must, set group_column (--group_column={name}). "
                f"If it is an attribute, such as a demographic group, set it to {NO_GROUPS!r} "
                f"(--group_column={NO_GROUPS})."
            )
        set_groups(rows, name, cells)


def set_groups(rows: RawData, name: str, cells: Iterable[object]) -> None:
    """Ties together the rows that agree in a column, and warns if that is fewer than it seems."""
    keys = group_keys(cells)
    count = len(set(keys) - {None})
    rows.groups = keys if rows.groups is None else link(rows.groups, keys)
    rows.notes.append(f"Rows with the same {name!r} share a fold; it has {count:,} values.")
    if blank := keys.count(None):
        rows.warnings.append(
            f"{name!r} is empty in {blank:,} of {len(keys):,} rows (first at {rows.place(keys.index(None))}), and "
            "each counts as a group of its own. If they belong to the row above, fill them in."
        )
    elif count == len(keys):
        rows.warnings.append(f"No two rows have the same {name!r}, so it keeps nothing together.")
