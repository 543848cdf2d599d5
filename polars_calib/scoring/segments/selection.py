"""Picks the findings: the most surprising segment, then the most surprising once that is taken out, and so on."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri_exp

from polars_calib.arrays import Array
from polars_calib.intervals import t_quantile, wilson
from polars_calib.scoring.segments.background import Background, Segment
from polars_calib.scoring.segments.judging import Judge, Verdicts
from polars_calib.scoring.segments.tables import Table

EVIDENT = 3  # standard errors between a part of a segment and the rest
SPARE_ROUNDS = 5  # for findings that later ones will explain
MOST_ROWS_FOR_AN_EXCEPTION = 2  # that may be added to say where a fault is, instead of where it is not


class Finding(NamedTuple):
    segment: Segment
    log_p: float
    lower: float  # of the ratio
    upper: float


@dataclass(frozen=True, kw_only=True)
class Selector:
    tables: Sequence[Table]  # the first is that of all rows
    confidence: float
    limit: int

    @property
    def _threshold(self) -> float:
        return float(np.log1p(-self.confidence))

    def findings(self) -> list[Finding]:
        """The surest first."""
        found = self._search(barred={})
        exceptions = [each.segment.rows for each in found if self._is_exception(each)]
        if exceptions:
            faultless = np.flatnonzero(np.any(exceptions, axis=0))
            narrower = self._search(barred={table: table.record_sums(None, faultless) > 0 for table in self.tables})
            is_short = 0 < len(narrower) <= len(found) + MOST_ROWS_FOR_AN_EXCEPTION
            if is_short and not any(map(self._is_exception, narrower)):
                found = narrower
        return found[: self.limit]

    def beyond(self, ratio: float) -> list[Finding]:
        """For each feature and pair, the surest segment above this ratio, and the surest below its inverse."""
        found = []
        for bound, direction in ((ratio, 1), (1 / ratio, -1)):
            judge = Judge(Background([], self.tables[0].records, shared=bound), self.tables[0])
            for table in self.tables:
                verdicts = judge(table)
                is_beyond = direction * (table.sums["observed"] - bound * table.sums["expected"]) > 0
                log_p = np.where(is_beyond, verdicts.log_p, np.inf)
                if log_p.min() < self._threshold:
                    found.append(self._finding(Segment(table, int(log_p.argmin())), verdicts))
        return sorted(found, key=attrgetter("log_p"))[: self.limit]

    def _is_exception(self, finding: Finding) -> bool:
        """Whether it stands out only by lacking the fault of a wider finding."""
        return self._given(finding.segment, []).log_p >= self._threshold

    def _search(self, barred: dict[Table, Array]) -> list[Finding]:
        chosen: list[Segment] = []
        for _ in range(self.limit + SPARE_ROUNDS):
            best = self._most_surprising(chosen, barred)
            if best is None:
                break
            chosen.append(best)
        while chosen:
            findings = [self._given(each, [other for other in chosen if other != each]) for each in chosen]
            findings.sort(key=attrgetter("log_p"))
            if findings[-1].log_p < self._threshold:
                return findings
            chosen.remove(findings[-1].segment)
        return []

    def _most_surprising(self, chosen: list[Segment], barred: dict[Table, Array]) -> Segment | None:
        judge = self._judge(chosen)
        taken = [segment for finding in chosen for segment in [finding, *finding.borders]]
        log_p = {table: np.where(barred.get(table, False), np.inf, judge(table).log_p) for table in self.tables}
        for segment in taken:
            log_p[segment.table][segment.place] = np.inf
        table = min(self.tables, key=lambda table: log_p[table].min())
        if not log_p[table].min() < self._threshold:
            return None
        best = Segment(table, int(log_p[table].argmin()))
        # A part of a fault can be more surprising than the whole, by chance or where its forecasts are surer.
        within_reach = min(self._threshold, log_p[table].min() / 2)
        parents = [each for each in self._parents(best) if log_p[each.table][each.place] < within_reach]
        for parent in sorted(parents, key=lambda each: log_p[each.table][each.place]):
            if not self._differs(best, parent, chosen):
                return parent
        return best

    def _differs(self, part: Segment, whole: Segment, chosen: list[Segment]) -> bool:
        rest = 1 - part.sum("expected") / whole.sum("expected")
        log_p = self._given(part, [*chosen, whole]).log_p + part.table.log_shares[part.place]
        # The whole's factor was fitted to the part too, which leaves it only the rest's share of its variance.
        return bool(rest > 1e-9 and -ndtri_exp(min(log_p, 0) - np.log(2)) > EVIDENT * np.sqrt(rest))

    def _parents(self, segment: Segment) -> list[Segment]:
        """The segments that have all its conditions but one."""
        conditions = segment.conditions
        wider = [table for table in self.tables if set(table.axes) < set(conditions)]
        return [Segment.at(table, conditions) for table in wider if len(table.axes) == len(conditions) - 1]

    def _judge(self, findings: list[Segment]) -> Judge:
        return Judge(Background(findings, self.tables[0].records), self.tables[0])

    def _given(self, segment: Segment, others: list[Segment]) -> Finding:
        return self._finding(segment, self._judge(others)(segment.table))

    @np.errstate(all="ignore")
    def _finding(self, segment: Segment, verdicts: Verdicts) -> Finding:
        log_p, size, freedom = (np.broadcast_to(values, verdicts.log_p.shape)[segment.place] for values in verdicts)
        weight = segment.sum("weight")
        rate = np.asarray(min(segment.sum("observed") / weight, 1))
        rates = np.stack(wilson(rate, size, t_quantile(self.confidence, freedom)))
        return Finding(segment, float(log_p), *(rates * weight / segment.sum("expected")))
