"""What the report says about time."""

from dataclasses import dataclass

import polars as pl

from polars_calib.reporting.drift import Change, Drift
from polars_calib.reporting.period_pass import PeriodPass


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Of one model."""

    periods: pl.DataFrame
    undated: int  # forecasts that have no time
    likeliest: Change | None  # None if no change could be tested; its p-value allows for all the models
    evident: bool

    @classmethod
    def of(cls, period_pass: PeriodPass, model: int) -> Timeline:
        scoring = period_pass.scoring
        assert scoring.confidence is not None
        sums = period_pass.by_period(model)
        drift = Drift(sums, clustered=bool(scoring.cluster))
        likeliest = drift.change()
        if likeliest is not None:
            likeliest = likeliest._replace(p_value=min(likeliest.p_value * len(scoring.forecasts.models), 1))
        return cls(
            periods=drift.table(scoring.confidence),
            undated=int(sums.filter(period=-1)["n"].sum()),
            likeliest=likeliest,
            evident=likeliest is not None and likeliest.p_value < 1 - scoring.confidence,
        )

    @property
    def change(self) -> Change | None:
        return self.likeliest if self.evident else None

    @property
    def lacks_intervals(self) -> bool:
        return self.periods.select((pl.col("ratio").is_not_null() & pl.col("ratio_lower").is_null()).any()).item()
