"""Picks the findings: the most surprising segment, then the most surprising once that is taken out, and so on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from polars_calib.scoring.segments.background import Background, Segment
from polars_calib.scoring.segments.judging import Judge
from polars_calib.scoring.segments.tables import Table
from polars_calib.scoring.uncertainty import wilson

SPARE_ROUNDS = 5  # for findings that later ones will explain


class Finding(NamedTuple):
    segment: Segment
    log_p: float
    lower: float  # of the ratio
    upper: float


def findings_in(tables: Sequence[Table], *, confidence: float, limit: int) -> list[Finding]:
    """The worst first. The first table is that of all rows."""
    threshold = np.log1p(-confidence)
    chosen: list[Segment] = []
    for _ in range(limit + SPARE_ROUNDS):
        log_p, best = _most_surprising(tables, chosen)
        if not log_p < threshold:
            break
        chosen.append(best)
    while chosen:
        findings = sorted((_given_the_others(each, chosen, tables[0], confidence) for each in chosen), key=_log_p)
        if findings[-1].log_p < threshold:
            # One that only lacks the bias of the others has no fault of its own.
            return [each for each in findings if not each.lower <= 1 <= each.upper][:limit]
        chosen.remove(findings[-1].segment)
    return []


def _log_p(finding: Finding) -> float:
    return finding.log_p


def _most_surprising(tables: Sequence[Table], chosen: list[Segment]) -> tuple[float, Segment]:
    """Of equally surprising ones, such as certain forecasts that failed, the most specific."""
    judge = Judge(Background(chosen, tables[0].records), tables[0])
    taken = [segment for finding in chosen for segment in [finding, *finding.borders]]
    candidates = []
    for table in tables:
        log_p = judge(table).log_p
        log_p[[segment.place for segment in taken if segment.table is table]] = np.inf
        ties = np.flatnonzero(log_p == log_p.min())
        place = int(ties[np.argmin(table.sums["n"][ties])])
        candidates.append((float(log_p[place]), Segment(table, place)))
    return min(candidates, key=lambda candidate: (candidate[0], candidate[1].sum("n")))


@np.errstate(all="ignore")
def _given_the_others(segment: Segment, chosen: list[Segment], everything: Table, confidence: float) -> Finding:
    from scipy.special import stdtrit

    others = [each for each in chosen if each != segment]
    verdicts = Judge(Background(others, everything.records), everything)(segment.table)
    log_p, size, freedom = (np.broadcast_to(values, verdicts.log_p.shape)[segment.place] for values in verdicts)
    weight = segment.sum("weight")
    rate = np.minimum(segment.sum("observed") / weight, 1)
    ends = np.array(wilson(rate, size, stdtrit(freedom, (1 + confidence) / 2))) * weight / segment.sum("expected")
    return Finding(segment, float(log_p), *ends)
