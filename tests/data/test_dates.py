import numpy as np
import pandas as pd
import pytest

from probing_jax.data.targets import as_targets
from probing_jax.errors import InputError

DAYS = pd.Timestamp("1900-01-01") + pd.to_timedelta(np.random.default_rng(0).choice(50_000, 15), "D")
FORMS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%d-%b-%Y", "%B %d, %Y"]


@pytest.mark.parametrize("cells", [*map(DAYS.strftime, FORMS), DAYS, DAYS.date], ids=[*FORMS, "timestamps", "dates"])
def test_dates_are_years_however_they_are_written(cells):
    targets = as_targets([*cells, None])
    expected = DAYS.year + (DAYS.day_of_year - 1) / (365 + DAYS.is_leap_year)
    assert targets.task == "regression"
    np.testing.assert_allclose(targets.values[:, 0], [*expected, np.nan], rtol=1e-12)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["01/02/2020", "03/04/2020", "05/05/2021"], "day or the month may come first"),
        (["1/15/60", "2/15/61", "3/15/62"], "four digits"),
        (["2020-01-01", "2020-02-30", "2020-03-01"], "'2020-02-30' .first in row 1"),
        (["15 March 0044", "14 Oct 1866", "2 July 1960"], "'15 March 0044'"),
        (["2020-01-01", "soon", "2020-03-01"], "'soon'"),
        (["1960-07-02", "-0044-03-15", "0800-12-25"], "'-0044-03-15'"),
    ],
)
def test_an_unclear_date_is_asked_about(cells, cause):
    with pytest.raises(InputError, match=cause):
        as_targets(cells)
    assert len(as_targets(cells, "multiclass").classes) == 3


def test_the_order_of_day_and_month_holds_for_the_whole_column():
    iso = as_targets(["2020-02-01", "2020-03-13", "2021-04-05"]).values
    for cells in (["01/02/2020", "13/03/2020", "5.4.2021"], ["02/01/2020", "03/13/2020", "April 5th, 2021"]):
        np.testing.assert_array_equal(as_targets(cells).values, iso)


def test_versions_and_a_few_dates_stay_classes():
    assert as_targets(["1.1.10", "1.2.10", "market 12"]).task == "multiclass"
    assert as_targets(["2020-01-01", "2021-01-01"]).task == "binary"
    assert as_targets(["2020-01-01", "2021-01-01", "2022-01-01"] * 2).task == "multiclass"
