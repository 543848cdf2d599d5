import shutil
import sys

import altair as alt
import numpy as np
import polars as pl
import pytest
import vl_convert
from playwright.sync_api import sync_playwright
from pytest import approx

import polars_calib as calib

HOSTILE = ["<b>bold</b>", "</script><script>document.title='run'</script>", "[red]{{ 7 * 7 }}"]
RACES = {name: name for name in ["white", "black", "other"]}


def values(chart):
    return [row for rows in chart.to_dict()["datasets"].values() for row in rows]


def test_the_diagram_shows_the_buckets_and_does_not_grow_with_the_rows(games):
    chart = games.lazy().calib.plot(["p", "q"], "y", by="g", buckets=calib.Uniform(5))
    assert isinstance(chart, alt.FacetChart) and "g = c" in vl_convert.vegalite_to_svg(chart.to_dict())
    points = [row for row in values(chart) if row["x"] is not None]
    expected = games.calib.buckets(["p", "q"], "y", by="g", buckets=calib.Uniform(5), confidence=0.95)
    assert [row["observed"] for row in points] == approx(expected["observed"].to_list())
    assert [row["high"] for row in points] == approx(expected["observed_upper"].to_list())
    assert len(values(pl.concat([games] * 30).calib.plot(["p", "q"], "y", by="g", buckets=calib.Uniform(5)))) == len(
        values(chart)
    )
    assert len(values(games.calib.plot("p", "y", buckets=calib.Exact(), confidence=None))) < 150


@pytest.fixture
def clicks():
    """Click-through forecasts in 5,000 groups, of which only the three largest are miscalibrated."""
    rng, rows = np.random.default_rng(0), 1_000_000
    group, p = (
        np.where(rng.random(rows) < 0.15, rng.integers(0, 3, rows), rng.integers(3, 5000, rows)),
        rng.uniform(2e-4, 4.9e-3, rows),
    )
    names = pl.Series([*HOSTILE, *map(str, range(3, 5000))]).gather(group)
    return pl.DataFrame({"<i>ad</i>": names, "<u>p</u>": p, "y": rng.random(rows) < p * np.where(group < 3, 2, 1)})


def test_rare_events_get_log_odds_axes(clicks):
    points = [row for row in values(clicks.calib.plot("<u>p</u>", "y")) if row["x"] is not None]
    assert len(points) > 5 and points[0]["x"] == approx(np.log(points[0]["forecast"]), abs=0.01)


def test_log_odds_buckets_get_log_odds_axes_even_for_common_events(games):
    chart = games.calib.plot("p", "y", buckets=calib.LogOdds())
    points = [row for row in values(chart) if row["x"] is not None]
    forecasts = np.array([row["forecast"] for row in points])
    assert len(points) > 5
    assert [row["x"] for row in points] == approx(np.log(forecasts / (1 - forecasts)))


@pytest.mark.parametrize(
    "fit, text",
    [
        (lambda c: c.fit_rake({"white": 0.5, "black": 0, "other": 0.5}, by="county"), "Shift in log odds"),
        (lambda c: c.fit_recalibration("turnout", "voted", method="isotonic", by="age"), "age = 65+"),
        (lambda c: c.fit_recalibration(RACES, "race", method="temperature"), "Recalibrated"),
    ],
)
def test_fits_draw(voters, fit, text):
    assert text in vl_convert.vegalite_to_svg(fit(voters.calib).plot().to_dict())


def test_a_missing_extra_is_named(games, monkeypatch):
    monkeypatch.setitem(sys.modules, "altair", None)
    with pytest.raises(ImportError, match=r"polars-calib\[plot\]"):
        games.calib.plot("p", "y")


@pytest.mark.parametrize(
    "forecast, outcome, options",
    [
        (RACES, "race", {"by": "age"}),
        ("turnout", "voted", {"by": "age", "buckets": calib.Isotonic()}),
        (["turnout", "sure"], "voted", {"rule": "log", "weight": "white"}),
    ],
)
def test_the_report_shows_the_score(voters, tmp_path, forecast, outcome, options):
    voters = voters.with_columns(sure=1)
    voters.calib.report(forecast, outcome, path=tmp_path / "r.html", **options)
    score = voters.calib.score(forecast, outcome, **options | {"by": None})[0, 5]
    assert f"{score:.3f}" in (page := (tmp_path / "r.html").read_text()) and "NaN" not in page


@pytest.mark.parametrize("scheme", [None, calib.Isotonic()], ids=repr)
def test_the_report_does_not_offer_to_remove_noise(forecasters, tmp_path, scheme):
    path = tmp_path / "r.html"
    forecasters.slice(200, 200).calib.report("calibrated", "won", path=path, buckets=scheme)
    assert "nothing shows it to be more than noise" in path.read_text()
    assert "Score (lower is better): 0; forecast: calibrated; variable: Calibration" in path.read_text()
    forecasters.calib.report("overconfident", "won", path=path, buckets=scheme)
    assert "nothing shows it" not in path.read_text()


def test_the_report_sees_a_fault_that_is_no_bias_or_slope(tmp_path):
    rng = np.random.default_rng(0)
    p = rng.random(20_000)
    rows = pl.DataFrame({"p": p, "y": rng.random(20_000) < p + 0.4 * np.sin(12 * np.pi * p) * p * (1 - p)})
    rows.calib.report("p", "y", by=(pl.int_range(pl.len()) % 2).alias("half"), path=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "<strong>p</strong> is miscalibrated" in page and "No group" not in page


def test_the_report_does_not_split_what_has_no_formula(voters, tmp_path):
    voters.calib.report(RACES, "race", rule="log", path=tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text()
    assert "Calibration and noise" in page and "beyond noise</text>" not in page


@pytest.mark.parametrize("by", [None, "g"])
def test_nothing_to_report(games, tmp_path, by):
    with pytest.raises(calib.InputError, match="nothing to report"):
        games.with_columns(g=1).clear().calib.report("p", "y", by=by, path=tmp_path / "r.html")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_the_report_in_a_browser(clicks, tmp_path):
    clicks.calib.report("<u>p</u>", "y", by="<i>ad</i>", path=(path := tmp_path / "r.html"), title=HOSTILE[1])
    assert path.stat().st_size < 3e6
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        assert requests == [path.as_uri()] and page.title() == HOSTILE[1]
        assert page.locator("script, b, i, u").count() == 0 and page.locator("svg").count() >= 6
        flagged = page.locator("table").last.locator("tr:has(.alarm) th").all_inner_texts()
        assert sorted(flagged[:3]) == sorted(f"<i>ad</i> = {label}" for label in HOSTILE)
        assert len(flagged) <= 4  # a raw 5% level would flag about a hundred of the calibrated groups
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("option", ["top_label", "per_class"])
def test_each_groups_panel_of_a_classifier_shows_its_buckets(voters, option):
    options = {"by": "age", "buckets": calib.Uniform(4), option: True}
    chart = voters.calib.plot(RACES, "race", **options)
    drawn = [row["observed"] for row in values(chart) if row["x"] is not None]
    expected = voters.calib.buckets(RACES, "race", **options)["observed"]
    assert sorted(drawn) == approx(sorted(expected))


def test_a_diagram_needs_a_row_to_draw(games):
    with pytest.raises(calib.InputError, match="nothing to draw"):
        games.with_columns(w=0).calib.plot("p", "y", weight="w")


@pytest.mark.parametrize(
    "draw, caption",
    [
        (
            lambda c: c.fit_recalibration("turnout", "voted", method="logistic", by="ward").plot(),
            "of 60 groups",
        ),
        (lambda c: c.fit_weights({"ward": dict.fromkeys(range(60), 1)}).plot(), "of 60 levels that moved most"),
        (lambda c: c.plot({name: name for name in ("white", "black", "other")}, "race", by="age"), "Top label"),
    ],
)
def test_a_chart_says_what_it_leaves_out(voters, draw, caption):
    assert caption in draw(voters.with_columns(ward=pl.col("voter") % 60).calib).to_json()


def test_the_chart_of_a_rake_shows_the_shares_of_its_largest_classes():
    targets = {f"class {size}": size / 120 for size in range(1, 16)}
    rows = pl.DataFrame({name: [1 / 15] for name in targets})
    chart = rows.calib.fit_rake(targets).plot()
    _bars, ticks = chart.to_dict()["hconcat"][0]["layer"]
    shown = {row["class"] for row in ticks["data"]["values"]}
    assert shown == {f"class {size}" for size in range(4, 16)}
    assert "the 12 largest of 15 classes" in chart.to_json()


@pytest.mark.parametrize("every, label", [("1y", ">2021<"), ("1mo", ">2021-01<")])
def test_long_periods_get_short_labels(forecasters, every, label):
    rows = forecasters.with_columns(
        day=pl.date("season", 1, 15), won=pl.when("won").then(pl.lit("yes")).otherwise(pl.lit("no"))
    )
    page = rows.calib.report("overconfident", "won", positive="yes", time="day", every=every).html
    assert label in page and "positive=" in page
