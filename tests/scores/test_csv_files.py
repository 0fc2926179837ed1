import pandas as pd

from probing_jax.scores.csv_files import write_csv


def test_formulas_are_text_in_the_header_as_in_cells(tmp_path):
    table = pd.DataFrame({"=1+1": [-1.5, 2.0], 7: pd.Categorical(["@a", "b"]), "text": ["\t+1", None]})
    write_csv(table, tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().splitlines() == ["'=1+1,7,text", "-1.5,'@a,'\t+1", "2.0,b,"]
    assert table.iloc[0].to_dict() == {"=1+1": -1.5, 7: "@a", "text": "\t+1"}
