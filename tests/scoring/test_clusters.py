import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scipy import stats
from scipy.special import logit

import polars_calib as calib
from polars_calib.inputs.columns import find_keys
from polars_calib.inputs.forecasts import Forecasts
from polars_calib.reporting.evidence import Evidence, buckets_of
from polars_calib.scoring.scores import Scoring
from polars_calib.streaming import summing
from polars_calib.streaming.sources import Eager

CLUSTERED = {"cluster": "c", "confidence": 0.9}
CLASSES = {name: name for name in ["white", "black", "other"]}


@pytest.fixture
def rows():
    """Forty equal clusters that span the groups, each with a shock of its own."""
    rng = np.random.default_rng(0)
    c = np.repeat(np.arange(40), 60)
    p = rng.choice([0.1, 0.3, 0.5, 0.8], len(c))
    y = rng.random(len(c)) < p + 0.03 + rng.normal(0, 0.15, 40)[c]
    return pl.DataFrame({"c": c, "p": p, "q": p**2, "y": y, "g": rng.choice(["a", "b"], len(c)), "w": 1 + c % 3})


def evidence_of(rows, by=None, scheme=calib.Graded()):
    scoring = Scoring(
        forecasts=Forecasts.find(rows.schema, "p", "y"),
        by=find_keys(rows.schema, by),
        cluster=find_keys(rows.schema, "c"),
        scheme=scheme,
        rule="brier",
        per_class=False,
        confidence=0.9,
    )
    return Evidence(Eager(rows), scoring, merge_buckets=True)


def test_the_test_is_two_t_tests_with_an_allowance_for_skew(call, rows):
    rows = rows.with_columns(pl.col("p") * 0.9)
    p, y = rows["p"].to_numpy(), rows["y"].to_numpy()
    centred = logit(p) - np.average(logit(p), weights=p * (1 - p))
    scores = np.stack([y - p, (y - p) * centred]).reshape(2, 40, 60).sum(axis=2)
    t = stats.ttest_1samp(scores, 0, axis=1).statistic
    skew = stats.skew(scores, axis=1) / 40**0.5
    unskewed = ((1 + skew * t / 3) ** 3 - 1) / skew + skew / 6
    largest = np.minimum(np.abs(t), np.abs(unskewed)).max()
    found = call(rows, "score", "p", "y", **CLUSTERED)
    assert found["calibration_p_value"].item() == approx(4 * stats.t.sf(largest, 39))


@pytest.mark.parametrize("rule, column", [("brier", "brier"), ("log", "log_loss")])
def test_the_score_has_the_t_interval_of_its_clusters(call, rows, rule, column):
    def loss(p, y):
        return (p - y) ** 2 if rule == "brier" else -np.log(np.abs(1 - y - p))

    p, y = rows["p"].to_numpy(), rows["y"].to_numpy() * 1.0
    means = loss(p, y).reshape(40, 60).mean(axis=1)
    size = y.var() / stats.sem(y.reshape(40, 60).mean(axis=1)) ** 2
    imagined = stats.norm.ppf(0.95) ** 2 / 2 * sum((loss(p.mean(), each) - means.mean()) ** 2 for each in (0, 1))
    half = stats.t.ppf(0.95, 39) * np.sqrt(stats.sem(means) ** 2 + imagined / size**2)
    found = call(rows, "score", "p", "y", rule=rule, **CLUSTERED)
    assert found[f"{column}_lower", f"{column}_upper"].row(0) == approx((means.mean() - half, means.mean() + half))


def test_the_debiased_term_is_the_mean_product_between_clusters(call, rows):
    # The fixture's weights follow the clusters' shocks, which looks like sampling by outcome and has its own formula.
    rows = rows.with_columns(w=1 + pl.int_range(pl.len()) % 3)
    expected = 0
    for bucket in rows.partition_by("p"):
        c, p, y, w = (bucket[name].to_numpy() for name in "cpyw")
        pairs = np.outer(w, w) * (c[:, None] != c)
        expected += w.sum() / rows["w"].sum() * ((p - y) @ pairs @ (p - y)) / pairs.sum()
    assert call(rows, "score", "p", "y", weight="w", **CLUSTERED)["calibration_debiased"].item() == approx(expected)


@pytest.mark.parametrize("options", [{}, {"weight": "w", "rule": "log"}, {"buckets": calib.Exact()}], ids=str)
def test_estimates_stay_and_groups_and_forecasters_are_scored_apart(call, rows, options, tiny_memory, monkeypatch):
    rows = rows.with_columns(pl.when(pl.col("c") % 7 > 0).then("q"))
    alone = [
        part.calib.score(name, "y", by="g", **options, **CLUSTERED)
        for part in rows.sort("g").partition_by("g")
        for name in "pq"
    ]
    monkeypatch.setattr(summing, "FEW_DENSE_VALUES", 50_000)
    found = call(rows, "score", ["p", "q"], "y", by="g", **options, **CLUSTERED)
    assert_frame_equal(found, pl.concat(alone))
    plain = rows.calib.score(["p", "q"], "y", by="g", **options)
    assert_frame_equal(found.select(plain.columns), plain)
    assert found["classification_lower"].is_null().all() and found["skill_lower"].is_not_null().all()


@pytest.mark.parametrize("options", [{}, {"weight": "w"}])
def test_trials_are_their_rows(call, rows, options):
    rows = rows.with_columns(w=1 + pl.col("p"))  # weights that go with the outcome would make bundles of the trials
    counts = rows.group_by("c", "p", "w").agg(pl.col("y").sum(), trials=pl.len())
    found = call(counts, "score", "p", "y", trials="trials", **options, **CLUSTERED)
    assert_frame_equal(found, rows.calib.score("p", "y", **options, **CLUSTERED))


def test_copies_of_a_row_add_no_evidence(call, games):
    once = games.head(300).with_row_index("c")
    columns = ["brier_lower", "skill_upper", "uncertainty_lower", "calibration_upper", "calibration_p_value"]
    found = call(pl.concat([once] * 20), "score", "p", "y", buckets=calib.Uniform(5), **CLUSTERED)
    expected = once.calib.score("p", "y", buckets=calib.Uniform(5), **CLUSTERED)
    assert found[columns].row(0) == approx(expected[columns].row(0), rel=0.01)


def test_races_without_upsets_prove_little(call):
    """Each race lists both candidates on 100 days. All 30 favourites won, as 90% forecasts allow."""
    favourite = np.repeat(np.linspace(0.85, 0.99, 30), 100)
    race = np.repeat(np.arange(30), 100)
    rows = {"c": np.tile(race, 2), "p": np.concatenate([favourite, 1 - favourite]), "y": np.repeat([1, 0], 3000)}
    assert call(rows, "score", "p", "y", **CLUSTERED)["calibration_p_value"].item() > 0.05


@pytest.mark.parametrize("options", [{}, {"rule": "log"}, {"per_class": True}, {"top_label": True}], ids=str)
def test_multiclass_rows_of_their_own_are_nearly_independent_rows(call, voters, options):
    voters = voters.head(3000).with_row_index("c").with_columns(v=pl.concat_arr(*CLASSES))
    voters = voters.with_columns(u=pl.concat_arr(pl.col(name) / 2 + 1 / 6 for name in CLASSES))
    models = [calib.Vector(name, list(CLASSES)) for name in "vu"]
    found = call(voters, "score", models, "race", by="voted", **options, **CLUSTERED)
    expected = voters.calib.score(models, "race", by="voted", confidence=0.9, **options)
    score = "log_loss" if "rule" in options else "brier"
    columns = ["voted", "forecast", score, "ece", f"{score}_lower", f"{score}_upper"]
    assert_frame_equal(found[columns], expected[columns], rel_tol=0.002)


def test_one_cluster_gives_no_intervals_and_two_give_one_degree_of_freedom(call, rows):
    plain = rows.calib.score("p", "y").columns
    for few in (rows.filter(c=0), rows.clear(), rows.with_columns(y=pl.lit(None, pl.Boolean))):
        assert set(call(few, "score", "p", "y", **CLUSTERED).drop(plain).row(0)) == {None}
    two = call(rows.filter(pl.col("c") < 2), "score", "p", "y", **CLUSTERED)
    surplus = rows.head(120).select(pl.col("y") - pl.col("p")).to_numpy().reshape(2, 60).sum(axis=1)
    assert two["calibration_lower"].item() == 0
    assert two["calibration_p_value"].item() == approx(2 * stats.ttest_1samp(surplus, 0).pvalue)
    assert call(rows, "score", "p", "y", by="c", **CLUSTERED)["brier_lower"].is_null().all()


@pytest.mark.parametrize("scheme", [calib.Quantile(5), calib.Isotonic()], ids=repr)
def test_buckets_cut_from_the_rows_are_refused(call, rows, scheme):
    with pytest.raises(calib.InputError, match="known before"):
        call(rows, "score", "p", "y", buckets=scheme, **CLUSTERED)


@pytest.mark.parametrize("scheme", [calib.Graded(), calib.Exact()], ids=repr)
def test_evidence_pools_a_cluster_over_the_groups(rows, scheme):
    grouped, whole = evidence_of(rows, "g", scheme), evidence_of(rows, None, scheme)
    expected = rows.calib.score("p", "y", buckets=scheme, **CLUSTERED)
    assert_frame_equal(grouped.scores(grouped.overall).drop("group"), expected)
    assert grouped.test(grouped.overall).p_value == approx(expected["calibration_p_value"].item())
    assert grouped.clusters(grouped.overall) == 40
    assert_frame_equal(*(each.points(buckets_of(each.overall, 0, 0)) for each in (grouped, whole)))


def test_a_repeated_outcome_counts_once_in_a_merged_point():
    c = np.repeat(np.arange(20), 50)
    evidence = evidence_of(pl.DataFrame({"c": c, "p": np.tile([0.2, 0.3], 500), "y": c < 5}))
    point = evidence.points(buckets_of(evidence.overall, 0, 0), pl.lit(0))
    level = 2 * stats.norm.cdf(stats.t.ppf(0.95, 19)) - 1
    assert point["low", "high"].row(0) == approx(stats.binomtest(5, 20).proportion_ci(level, "wilson"), abs=0.01)


def test_charts_and_reports_take_clusters(rows, voters, tmp_path):
    assert rows.calib.plot(["p", "q"], "y", by="g", cluster="c").to_dict()
    assert rows.calib.plot("p", "y", by="c", cluster="c").to_dict()
    rows.calib.report(["p", "q"], "y", by="g", cluster="c", rule="log", path=tmp_path / "a.html")
    rows.calib.report("p", "y", cluster=pl.col("c") * 0, path=tmp_path / "b.html")
    voters.calib.report(CLASSES, "race", by="voted", cluster="county", path=tmp_path / "c.html")
