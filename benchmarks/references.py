"""The same work done with other libraries."""

import warnings

import duckdb
import numpy as np
import ot
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

TOL = 1e-9


def sklearn_score(p, y):
    calibration_curve(y, p, n_bins=100, strategy="uniform")
    return brier_score_loss(y, p)


def duckdb_score(source, by=(), weight="1"):
    """Brier score and both indices, from a Parquet path or an Arrow table."""
    keys, origin = "".join(f"{key}, " for key in by), "source" if not isinstance(source, str) else f"'{source}'"
    return duckdb.sql(f"""
        select {keys} sum(loss) / sum(n) as brier, sum((p - x) ^ 2 / n) as calibration_index,
            sum(x * (n - x) / n) as classification_index
        from (
            select {keys} floor(p * 100 + 0.5) as bucket, {"count(*)" if weight == "1" else f"sum({weight})"} as n,
                sum({weight} * p) as p, sum({weight} * y::int)::double as x,
                sum({weight} * (p - y::int) * (p - y::int)) as loss
            from {origin} group by all
        ) group by all order by all
    """).pl()


def numpy_ipf(m, shares, weight=None):
    """Two matrix-vector products a step, to the same relative tolerance as ours."""
    weight = np.full(len(m), 1 / len(m)) if weight is None else weight / weight.sum()
    u = np.ones(m.shape[1])
    while True:
        r = 1 / (m @ u)
        reached = u * ((r * weight) @ m)
        if np.abs(reached / shares - 1).max() <= TOL:
            return m * u * r[:, None]
        u *= shares / reached


def numpy_ipf_by_group(m, group, shares, weight=None):
    order, result = np.argsort(group, kind="stable"), np.empty_like(m)
    for rows in np.split(order, np.flatnonzero(np.diff(group[order])) + 1):
        result[rows] = numpy_ipf(m[rows], shares[group[rows[0]]], None if weight is None else weight[rows])
    return result


def pot_sinkhorn(m, shares):
    """From probabilities to probabilities, so the time includes turning them into costs."""
    with np.errstate(divide="ignore"):
        rows, cost = len(m), -np.log(m)
    return ot.sinkhorn(np.full(rows, 1 / rows), shares, cost, 1.0, stopThr=TOL * shares.min()) * rows


def leafblower_weights(frame, margins):
    shares = {name: {k: v / sum(totals.values()) for k, v in totals.items()} for name, totals in margins.items()}
    return leafblower_trimmed(frame, shares, None)


def leafblower_trimmed(frame, shares, trim):
    import leafblower

    least, most = trim or (0, 1e6)
    options = {"min_weight": least, "max_weight": most, "attach_weights": False, "convergence": {"absolute": TOL}}
    if trim:
        options["bounds_mode"] = "unit"
    with warnings.catch_warnings(action="ignore"):  # it reports each weight that it limits
        found = leafblower.harvest(frame, shares, **options)
    return np.asarray(found["weights"] if isinstance(found, dict) else found)


def weightipy_weights(frame, shares, trim):
    """It has a cap but no lower limit, and keeps its own looser tolerance."""
    import weightipy

    scheme = weightipy.scheme_from_dict(shares, rim_params={"cap": trim[1] if trim else 0})
    return weightipy.weight_dataframe(frame, scheme)["weights"].to_numpy()


def svy_trimmed(frame, shares, trim):
    """It rakes without limits, which is less work, and the weights are then cut off."""
    totals = {name: {level: share * frame.height for level, share in levels.items()} for name, levels in shares.items()}
    return svy_weights(frame.with_columns(one=1.0), totals).clip(*(trim or (0, None)))


def svy_means(frame, cluster):
    import svy

    sample = svy.Sample(frame, svy.Design(wgt="w", stratum="stratum", psu=cluster))
    found = sample.estimation.mean("y", by="domain").to_polars()
    return found.sort(found["domain"].cast(int))["est", "se"]


def svy_weights(frame, margins):
    import svy

    return svy.Sample(frame, svy.Design(wgt="one")).weighting.rake(controls=margins, tol=TOL).data["rk_wgt"].to_numpy()
