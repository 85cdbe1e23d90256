import csv

import numpy as np

from manyheads.files.writing.csv_output import write_csv


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-0.5", "@SUM(A1)", "\tx", "\rx", " =1"]
    others = [-0.5, np.float32(-0.5), -3, None, 'a "b",\n東京']
    write_csv(tmp_path / "a.csv", ["=name"], iter([formulas, others]))
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as written:
        assert list(csv.reader(written)) == [
            ["'=name"],
            [f"'{formula}" for formula in formulas],
            ["-0.5", "-0.5", "-3", "", 'a "b",\n東京'],
        ]
