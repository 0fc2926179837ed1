"""How well a lexicon's labels agree with reference labels, group by group.

    python benchmarks/lexicon_agreement.py crows_pairs_labels.csv [--lexicon mine.csv]

The reference is a table of texts with one yes/no column for each group.
"""

import argparse

from sklearn.metrics import cohen_kappa_score, precision_recall_fscore_support

from probing_jax.data.identities import find_groups
from probing_jax.data.loading import load_dataset


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reference")
    parser.add_argument("--lexicon")
    options = parser.parse_args()

    reference = load_dataset(options.reference, trim=True)
    found = find_groups(reference.texts, options.lexicon, reference.label_names).values
    columns = [*zip(reference.label_names, reference.targets.values.T, found.T, strict=True)]
    print("| Group | Reference | Lexicon | Precision | Recall | Cohen's kappa |\n|---|--:|--:|--:|--:|--:|")
    for name, theirs, ours in [*columns, ("**all**", reference.labels.ravel(), found.ravel())]:
        precision, recall, _, _ = precision_recall_fscore_support(theirs, ours, average="binary", zero_division=0)
        kappa = cohen_kappa_score(theirs, ours)
        print(f"| {name} | {theirs.sum():,.0f} | {ours.sum():,.0f} | {precision:.2f} | {recall:.2f} | {kappa:.2f} |")


if __name__ == "__main__":
    main()
