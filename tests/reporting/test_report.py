import html
import re
import shutil
import subprocess
import sys
from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
import vl_convert
from playwright.sync_api import sync_playwright

import polars_calib as calib
from polars_calib.reporting import faults, wording

ODD = "^it's \"<b>\\$"
START = datetime(2026, 3, 1)


@pytest.fixture(scope="module")
def log():
    """`p` is too high in one country on one device, and everywhere from 19 March. `bad` is always too low."""
    rng, rows = np.random.default_rng(0), 90_000
    second, true = rng.integers(0, 30 * 86_400, rows), rng.uniform(0.05, 0.3, rows)
    country, device = rng.choice([ODD, "DE", "US", "JP"], rows), rng.choice(["phone", "desk"], rows)
    p = true * np.where((country == ODD) & (device == "phone"), 1.6, 1) * np.where(second >= 18 * 86_400, 1.4, 1)
    columns = {"second": second, "country": country, "device": device, "y": rng.random(rows) < true}
    frame = pl.DataFrame(columns | {"p": p, "good": true, "bad": true / 2, "w": rng.uniform(0.5, 2, rows)})
    return frame.with_columns(at=START + pl.duration(seconds="second"), user=pl.col("second") % 500)


def classifier(classes, rows):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (rows, classes))
    label = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    biased = logits + 2 * (np.arange(classes) == 3)
    frame = pl.DataFrame({"sharp": 3 * logits, "biased": biased, "y": label, "week": rng.integers(0, 8, rows)})
    return frame, [calib.Vector(name, logits=True) for name in ("sharp", "biased")]


def text_of(report):
    bare = re.sub(r"<[^>]+>", "", re.sub(r"<(svg|style).*?</\1>", "", report.html, flags=re.DOTALL))
    return " ".join(html.unescape(bare).split())


def fixed_by(report, rows, part):
    """The result of the first call that has this text."""
    lines = map(html.unescape, re.findall(r"<pre><code>(.*?)</code>", report.html))
    scope = {"df": rows, "pl": pl, "calib": calib}
    exec(next(line for line in lines if part in line), scope)
    return scope["fixed"]


def ratio(rows, forecast="p"):
    return rows["y"].sum() / rows[forecast].sum()


def test_three_scans_find_both_faults_and_the_calls_fix_them(log):
    seen = []
    counted = log.lazy().map_batches(lambda rows: seen.append(rows.height) or rows, streamable=True)
    options = {"time": "at", "features": ["country", "device"], "by": "device", "cluster": "user", "weight": "w"}
    report = counted.calib.report(["p", "good", "bad"], "y", **options)
    assert sum(seen) == 3 * log.height and len(report.html) < 3e6
    text = text_of(report)
    assert text.count("A change began") == 1 and "A change began around 2026-03-19" in text
    assert f"Where country = {ODD}, device = phone, forecasts are" in text and "<b>" not in report.html
    assert "bad: forecasts are 50% too low" in text
    assert "Each of the 500 clusters by user counts as one" in text

    segment, since = (pl.col("country") == ODD) & (pl.col("device") == "phone"), pl.col("at") >= date(2026, 3, 19)
    for part, where in [("is_in_segment", segment), ("is_since_change", since), ("by=['device']", pl.lit(True))]:
        assert ratio(log.filter(where)) < 0.85
        fixed = fixed_by(report, log, part)
        forecast = "bad" if fixed["p"].equals(log["p"]) else "p"
        assert ratio(fixed.filter(where), forecast) == pytest.approx(1, abs=0.02)
    assert ratio(fixed_by(report, log, "'bad'"), "bad") == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("buckets", [calib.Quantile(7), calib.Isotonic()])
def test_ordered_buckets_by_group_take_no_extra_scan(log, buckets):
    seen = []
    counted = log.lazy().map_batches(lambda rows: seen.append(rows.height) or rows, streamable=True)
    report = counted.calib.report("p", "y", time="at", features=["country"], by="device", buckets=buckets)
    assert sum(seen) == 3 * log.height

    overall = log.calib.score("p", "y", buckets=buckets)
    assert wording.number(overall["classification"].item()) in text_of(report)


def test_a_page_that_is_too_large_is_drawn_again_with_fewer_models(log, monkeypatch):
    rows = log.head(5000).with_columns(**{f"m{k}": pl.col("p") * (1 - k / 10) for k in range(4)})
    whole = rows.calib.report(pl.col("^m.$"), "y")
    limit = len(whole.html.encode()) - 1
    monkeypatch.setattr("polars_calib.reporting.report.MOST_BYTES", limit)
    smaller = rows.calib.report(pl.col("^m.$"), "y")
    assert len(smaller.html.encode()) < limit
    assert smaller.html.count("<svg") == whole.html.count("<svg") - 1
    assert all(f"m{k}" in text_of(smaller) for k in range(4))


def test_a_page_that_is_too_large_with_one_model_is_still_given(log, monkeypatch):
    rows = log.head(5000)
    whole = rows.calib.report("p", "y")
    monkeypatch.setattr("polars_calib.reporting.report.MOST_BYTES", 1)
    assert text_of(rows.calib.report("p", "y")) == text_of(whole)


AT = pl.col("at")


@pytest.mark.parametrize(
    "time, every, label",
    [
        (AT.dt.date(), None, "2026-03-19"),
        (AT.dt.replace_time_zone("Asia/Tokyo").dt.cast_time_unit("ns"), timedelta(days=1), "2026-03-19"),
        (
            AT.dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Berlin") + timedelta(hours=11),
            "12h",
            "2026-03-19 12:00",
        ),
        (AT.dt.strftime("%FT%T"), None, "2026-03-19"),
        (AT.dt.strftime("%FT%TZ"), None, "2026-03-19"),
        ((AT + timedelta(hours=12)).dt.strftime("%FT%R+12:00"), None, "2026-03-19"),
        (AT.dt.day(), None, f"{ODD} = 19"),
        (pl.col("second") // 3600, 48, f"{ODD} = 432"),
    ],
)
def test_kinds_of_time(log, time, every, label):
    rows = log.with_columns(pl.when(pl.col("user") > 0).then(time).alias(ODD))
    report = rows.calib.report("p", "y", time=ODD, every=every)
    assert f"A change began around {label}:" in text_of(report)
    assert f"left out of this section only: {(log['user'] == 0).sum()}." in text_of(report)
    fixed = fixed_by(report, rows, "is_since_change")
    assert ratio(fixed.filter(date(2026, 3, 19) <= AT, pl.col("user") > 0)) == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"every": "1d"}, "needs `time`"),
        ({"time": "w"}, "dates, datetimes or integers"),
        ({"time": "country"}, "Write times as"),
        ({"time": "at", "every": "daily"}, "length of time"),
        ({"time": "at", "every": "0d"}, "length of time"),
        ({"time": "user", "every": "1d"}, "whole number"),
        ({"time": "at", "every": "1h"}, "into 720 periods"),
        ({"time": pl.when(pl.col("w") < 0).then(AT)}, "null in every row"),
    ],
)
def test_bad_times(log, options, message):
    with pytest.raises(calib.InputError, match=message):
        log.calib.report("p", "y", **options)


@pytest.mark.parametrize(
    "feature",
    [
        pl.col("user"),
        pl.col("user") // 50,
        (pl.col("user") // 50 * 0.1).cast(pl.Float32),
        pl.col("user") / 7,
        pl.col("user") < 100,
        pl.when(pl.col("user") >= 100).then(1.5),
        (pl.col("user") // 100).cast(pl.Date),
        (START + pl.duration(hours="user")).dt.replace_time_zone("Asia/Tokyo"),
        pl.duration(hours=(pl.col("user") + 200) % 500),
    ],
)
def test_the_call_picks_the_rows_of_the_finding(log, feature):
    rows = log.with_columns(feature.alias(ODD), p=pl.col("good") * pl.when(pl.col("user") < 100).then(2).otherwise(1))
    report = rows.calib.report("p", "y", features=ODD)
    condition = re.search(r"by=(.*)\.alias\('is_in_segment", html.unescape(report.html))[1]
    assert f"{rows.filter(eval(condition)).height:,} forecasts:" in text_of(report)


@pytest.mark.parametrize("options", [{}, {"weight": "w", "rule": "log"}, {"cluster": "user", "time": "at"}])
def test_the_comparison_is_that_of_compare(log, options):
    rows = log.with_columns(pl.when(pl.col("user") > 9).then("p"))
    text = text_of(rows.calib.report(["bad", "good", "p"], "y", **options))
    options.pop("time", None)
    for row in rows.calib.compare(["bad", "p"], "y", baseline="good", **options).to_dicts():
        difference, lower, upper = (wording.number(row[name]) for name in ("difference", "lower", "upper"))
        assert re.search(f"{row['forecast']} {row['n']:,} {difference} ?{lower} to {upper}", text)


def test_counts_give_the_report_of_their_trials(log):
    rows = log.with_columns(pl.col("p", "good").round(2), day=AT.dt.date())
    counts = rows.group_by("p", "good", "day").agg(pl.col("y").sum(), shown=pl.len())
    report = counts.calib.report(["p", "good"], "y", trials="shown", time="day")
    sections = [
        text_of(each).split("Over time")[1] for each in (report, rows.calib.report(["p", "good"], "y", time="day"))
    ]
    assert sections[0] == sections[1]
    assert fixed_by(report, counts, "'p'").select((pl.col("p") * pl.col("shown")).sum()).item() == pytest.approx(
        rows["y"].sum()
    )


def test_a_bad_model_leaves_room_in_the_table(log):
    rows = log.with_columns(shop=pl.col("user") % 50, bad=pl.col("good") * 3)
    rows = rows.with_columns(p=pl.col("good") * pl.when(shop=7).then(1.6).otherwise(1))
    assert "shop = 7 p " in text_of(rows.calib.report(["bad", "p"], "y", by="shop"))


@pytest.mark.parametrize("options", [{}, {"per_class": True}, {"top_label": True}, {"cluster": "user"}])
def test_several_multiclass_models(options):
    rows, models = classifier(6, 4000)
    rows = rows.with_columns(user=pl.int_range(pl.len()) % 200, half=pl.int_range(pl.len()) % 2)
    report = rows.calib.report(models, "y", time="week", features="half", by="half", **options)
    assert "row by row" in text_of(report)
    fixed = fixed_by(report, rows, "'sharp'")
    assert fixed.calib.score("sharp", "y", top_label=True, buckets=calib.Uniform(5))["ece"].item() < 0.03
    if not options:
        assert "forecasts of class 3 are" in text_of(report) and "top-label forecasts are" in text_of(report)
        assert (
            wording.number(rows.calib.compare(models, "y", baseline=models[1])["difference"].abs().item())
            in report.html
        )


def test_many_classes_give_a_few_panels_on_plain_axes():
    rows, models = classifier(200, 3000)
    svg = vl_convert.vegalite_to_svg(rows.calib.plot(models[1], "y").to_dict())
    assert re.findall(r">(Top label|Class \d+)</text>", svg)[:2] == ["Top label", "Class 3"]
    assert "The 5 worst of 200 classes" in svg and "0.0" not in "".join(re.findall(r">([^<]*)</text>", svg))


@pytest.mark.parametrize("rows", [1, 2, 30])
@pytest.mark.parametrize("cluster", [None, "device"])
def test_tiny_and_degenerate_logs(log, rows, cluster):
    tiny = log.head(rows).with_columns(never=0.0, absent=pl.lit(None, pl.Float64))
    options = {"time": "at", "by": "country", "features": "device", "rule": "log", "cluster": cluster}
    text = text_of(tiny.calib.report(["p", "never", "absent"], "y", **options))
    assert not re.search(r"\b(nan|None|inf)\b", text, re.IGNORECASE)


@pytest.mark.parametrize(
    "forecast, observed, words",
    [
        (0.111, 0.1, "11% too high"),
        (0.07, 0.1, "30% too low"),
        (0.3, 0.1, "3.0 times too high"),
        (1.004, 1, "0.4% too high"),
    ],
)
def test_ratios_in_words(forecast, observed, words):
    assert wording.off_by(forecast, observed) == words


def test_forecasts_of_an_event_that_never_happens_get_no_ratio():
    rows = pl.DataFrame({"p": [0.3] * 200, "y": False})
    assert "forecasts are too high, with no event at all" in text_of(rows.calib.report("p", "y"))


def test_forecasts_that_became_exact_are_right_on_average():
    rows = pl.DataFrame({"week": np.repeat(range(10), 400), "y": [True, False] * 2000})
    rows = rows.with_columns(p=pl.when(pl.col("week") < 5).then(0.75).otherwise(0.5))
    text = text_of(rows.calib.report("p", "y", time="week"))
    assert "forecasts were 50% too high; since then they are right on average" in text


def test_the_command_reads_dates_from_csv(log, tmp_path):
    log.write_csv(tmp_path / "log.csv")
    options = "--forecast p --outcome y --time at --every 1d --feature country --feature device -o r.html"
    subprocess.run(
        [sys.executable, "-m", "polars_calib", "report", "log.csv", *options.split()], cwd=tmp_path, check=True
    )
    page = (tmp_path / "r.html").read_text()
    assert "around <time>2026-03-19</time>" in page and "device = phone" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium on PATH")
def test_nothing_overflows_and_a_notebook_keeps_its_styles(log):
    long = "a_forecaster_with_a_very_long_name" * 3
    rows = log.with_columns(pl.col("p").alias(long), rare=pl.col("good") * 1e-7, day=AT.dt.date())
    report = rows.calib.report([long, "good", "rare"], "y", time="at", by="day", features="country")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet).new_page()
        page.set_content(report.html)
        for width in (1280, 900, 700, 320):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate("[...document.querySelectorAll('td, th')].every(e => e.scrollWidth <= e.clientWidth)")
            assert page.evaluate("[...document.querySelectorAll('time')].every(e => e.getClientRects().length == 1)")
        page.set_content(f"<style>h1 {{ display: none }}</style><p>cell</p>{report._repr_html_()}")
        assert page.frame_locator("iframe").locator("h1").is_visible()
        assert page.evaluate("getComputedStyle(document.querySelector('p')).maxWidth") == "none"


GOOD = pl.col("good")


def test_forecasters_on_different_rows_are_not_ranked(log):
    rows = log.with_columns(q=pl.when(GOOD < 0.1).then(GOOD * 2), absent=pl.lit(None, pl.Float64))
    text = text_of(rows.calib.report(["good", "q", "absent"], "y"))
    assert "On the rows that both have, good beats q." in text and "the best" not in text
    assert "90,000 forecasts of" in text and "absent has no forecasts" in text


def test_an_infinite_loss_is_a_fault(log):
    rows = log.with_columns(q=pl.when(pl.int_range(pl.len()) == pl.col("y").arg_max()).then(0.0).otherwise(GOOD))
    report = rows.calib.report(["good", "q"], "y", rule="log")
    assert "q has an infinite log loss" in text_of(report) and "does not show" not in text_of(report)
    assert fixed_by(report, rows, "floor=")["q"].min() > 0
    assert "none is best" in text_of(rows.with_columns(r="q").calib.report(["q", "r"], "y", rule="log"))


@pytest.mark.parametrize("before, words", [(0.65, "Since 2026-03-19, forecasts are"), (0.3, "since then they are")])
def test_the_summary_gives_the_current_state(log, before, words):
    rows = log.with_columns(q=GOOD * pl.when(date(2026, 3, 19) <= AT).then(2).otherwise(before))
    assert words in text_of(rows.calib.report("q", "y", time="at")).split("Faults, and")[0]


@pytest.mark.parametrize(
    "events, fault",
    [([10, 50], "too high"), ([30, 90], "too low"), ([10, 90], "miscalibrated"), ([30, 50], "overconfident")],
)
def test_a_fault_is_named_as_its_figures_show(events, fault):
    buckets = pl.DataFrame({"weight": [100, 100], "forecast_sum": [20, 80], "event_weight": events})
    assert faults._borne_out("overconfident", buckets) == fault


def test_classes_are_no_rivals():
    rows, models = classifier(6, 4000)
    text = text_of(rows.calib.report(models[0], "y", per_class=True))
    assert "the best" not in text and "The event happened" not in text and text.count("fixed = ") == 1


def test_what_could_not_be_tested_is_no_negative_result(log):
    text = text_of(log.with_columns(k=1).calib.report("p", "y", cluster="k", features="device", by="country"))
    assert "could not search device" in text and "groups could not be tested" in text and "one cluster" in text
    assert "1 forecast of" in text_of(log.head(1).calib.report("p", "y"))


def test_exceptions_and_infinite_ratios():
    assert faults.is_exception({"ratio_lower": 0.9, "ratio_upper": np.inf})
    assert not faults.is_exception({"ratio_lower": np.inf, "ratio_upper": np.inf})
    assert "no chance" in wording.off_by(1, np.inf)


def test_a_bad_time_gets_only_our_message(log):
    with pytest.raises(calib.InputError) as caught:
        log.with_columns(at=pl.lit("3/4/2024")).calib.report("p", "y", time="at")
    assert str(caught.value).endswith("18:30:00.")


def test_long_names_keep_the_page_small(log):
    names = ["<" * 20_000 + str(place) for place in range(14)]
    rows = log.head(3000).with_columns(pl.col("bad").alias(name) for name in names)
    assert len(rows.calib.report(names, "y", by="device").html.encode()) < 3e6


def test_quarters_are_named(log):
    rows = log.with_columns(at=START + pl.duration(days=pl.col("second") // 3600))
    assert re.search(r"2026 Q[1-4]", rows.calib.report("p", "y", time="at", every="1q").html)


def test_an_exception_is_no_fault(log):
    rows = log.head(12_000).with_columns(k=(pl.int_range(pl.len()) % 12).cast(pl.String))
    text = text_of(
        rows.with_columns(p=GOOD * pl.when(k="3").then(1).otherwise(0.4)).calib.report("p", "y", features="k")
    )
    assert "An exception: Where k = 3" in text and "is_in_segment" not in text
