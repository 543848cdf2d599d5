import polars as pl
import pytest

import polars_calib as calib

ROWS = {"county": ["Adams", "Jefferson"], "a": [0.2, 0.6], "b": [0.8, 0.4]}


def test_a_misspelt_key_is_named_from_both_sides(call):
    targets = pl.DataFrame({"county": ["Adams", "Jeferson"], "a": [0.5, 0.5]})
    with pytest.raises(calib.InputError, match=r"for group county='Jefferson'.*list group county='Jeferson', which"):
        call(ROWS, "rake", targets, by="county")
    with pytest.raises(calib.InputError, match=r"for group county='Jefferson'.*list group county='Jeferson', which"):
        call(ROWS, "rake_weights", {"county": {"Adams": 5, "Jeferson": 7}})


def test_a_figure_is_said_to_be_one_groups(call):
    targets = pl.DataFrame({"county": ["Adams", "Jefferson"], "a": [10, 30], "b": [20, 40]})
    # A LazyFrame's batches may arrive in either order.
    either = "'Adams'; county='Jefferson' they sum to 30|'Jefferson'; county='Adams' they sum to 70"
    with pytest.raises(calib.InputError, match=rf"({either}) \(in the first of them\)"):
        call(ROWS, "rake", targets, by="county")


def test_a_wrong_overall_target_is_not_blamed_on_the_data(call):
    with pytest.raises(calib.InputError, match="must sum to at most 1, but they sum to 62"):
        call(ROWS, "rake", {"a": 62})


def test_other_names_for_keys_need_a_margin(call):
    with pytest.raises(calib.InputError, match=r"Margin\(targets, by="):
        call(ROWS, "rake", pl.DataFrame({"NAME": ["Adams", "Jefferson"], "a": [0.5, 0.5]}), by={"county": "NAME"})


def test_a_blank_key_does_not_excuse_keys_that_match_nothing(call):
    rows = {"county": ["Adams", "Jefferson", None], "a": [0.2, 0.6, 0.4]}
    targets = pl.DataFrame({"county": ["08059", None], "a": [0.5, 0.5]})
    with pytest.raises(calib.InputError, match="No group at all"):
        call(rows, "rake", targets, by="county", unmatched="keep")


def test_a_key_matches_even_if_its_target_is_not_yet_known(call):
    targets = pl.DataFrame({"county": ["Adams"], "a": pl.Series([None], dtype=pl.Float64)})
    assert call(ROWS, "rake", targets, by="county", unmatched="keep", missing="keep")["a"].to_list() == ROWS["a"]
