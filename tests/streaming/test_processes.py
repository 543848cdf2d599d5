"""What only a whole process can show: its peak memory, deadlocks, and how it ends."""

import pytest

MANY_PLANS = """
    from polars_calib.streaming import bin_sums, spool
    bin_sums.MOST_DENSE_VALUES = bin_sums.MOST_WAITING_VALUES = spool.MEMORY_BYTES = 2000
    pl.Config.set_streaming_chunk_size(500)
    rng = np.random.default_rng(0)
    rows = pl.LazyFrame({"p": rng.random(5000), "y": rng.random(5000) < 0.5, "g": rng.integers(0, 50, 5000)})

    def plans(rows):
        for k in range(1, 5):
            own = rows.with_columns(pl.col("p") ** k)
            yield own.calib.score("p", "y", by="g")
            yield own.calib.score("p", "y", by="g", weight="p", buckets=calib.Isotonic())
            yield own.calib.rake({"p": 0.3}, by="g").calib.rake({"p": 0.4}).calib.score("p", "y")

    for engine in ("streaming", "in-memory"):
        print(len(pl.collect_all(plans(rows), engine=engine)))
        try:
            pl.collect_all(plans(rows.with_columns(pl.col("p") * 9)), engine=engine)
        except calib.InputError:
            print("refused")
"""


@pytest.mark.parametrize("threads", ["1", "2", "8"])
def test_many_plans_at_once_do_not_deadlock(script, threads):
    assert script(MANY_PLANS, POLARS_MAX_THREADS=threads).split() == ["12", "refused"] * 2


FAILING_AT_ONCE = """
    from concurrent.futures import ThreadPoolExecutor
    rng = np.random.default_rng(0)
    good = pl.DataFrame({"p": rng.random(200_000), "y": rng.random(200_000) < 0.5, "g": 1})
    fit = good.calib.fit_rake({"p": 0.3}, by="g")
    good.write_parquet("rows.parquet", row_group_size=10_000)
    rows = pl.scan_parquet("rows.parquet")
    too_high, unknown = rows.with_columns(pl.col("p") * 2), rows.with_columns(pl.col("g") + 1)
    plans = {
        "must hold probabilities": too_high.calib.score("p", "y"),
        "'p' must hold": too_high.calib.apply(fit),
        "must be in the fit": unknown.calib.apply(fit).select("p"),
    }

    def names_its_cause(cause):
        try:
            plans[cause].collect()
        except calib.InputError as error:
            return cause in str(error)

    with ThreadPoolExecutor(9) as threads:
        print(*set(threads.map(names_its_cause, [*plans] * 9)))
"""


@pytest.mark.parametrize("threads", ["1", "2", "8"])
def test_plans_that_fail_at_once_on_a_users_threads_all_name_their_cause(script, threads):
    assert script(FAILING_AT_ONCE, POLARS_MAX_THREADS=threads).split() == ["True"]


TWO_FAILING_STEPS = """
    fit = pl.DataFrame({"p": [0.5, 0.5]}).calib.fit_rake({"p": 0.4})
    rows = pl.DataFrame({"p": [0.5] * 299_999 + [7.0], "y": 2})
"""


@pytest.mark.parametrize("threads", ["1", "2", "8"])
def test_a_count_that_meets_an_earlier_steps_fault_counts_that_one(script, threads):
    program = """
    reads = iter([rows.head(1)])  # the query stops at its first row, and only the count gets to the last
    source = pl.defer(lambda: next(reads, rows), schema=rows.schema)
    try:
        source.calib.apply(fit).calib.score("p", "y").collect()
    except calib.InputError as error:
        print(error)
    """
    assert "but 1 row breaks that rule: 7.0" in script(TWO_FAILING_STEPS + program, POLARS_MAX_THREADS=threads)


@pytest.mark.parametrize("threads", ["1", "2", "8"])
def test_two_steps_that_fail_at_once_give_the_first_count_or_say_that_they_have_none(script, threads):
    """Which of the two is a race, since more batches can fail than Polars has threads to wait on."""
    program = """
    for _ in range(20):
        try:
            rows.lazy().calib.apply(fit).calib.score("p", "y").collect()
        except calib.InputError as error:
            print(error)
    """
    messages = script(TWO_FAILING_STEPS + program, POLARS_MAX_THREADS=threads).splitlines()
    assert len(messages) == 20
    for message in messages:
        assert "'p' must hold probabilities" in message.replace("\\", "") or "'y' must hold 0 or 1" in message
        assert "but 1 row breaks that rule: 7.0" in message or "the rows were not counted" in message


SCHEMAS_AT_ONCE = """
    import pandera.errors
    rows = pl.DataFrame({"p": np.random.default_rng(0).random(100_000), "y": True})
    rows.write_parquet("rows.parquet", row_group_size=5000)
    schema = calib.schemas.forecasts("p", "y")

    def checked(factor):
        for power in range(1, 7):
            yield schema.validate(pl.scan_parquet("rows.parquet").with_columns(pl.col("p") ** power * factor))

    print(len(pl.collect_all(checked(1))))
    try:
        pl.collect_all(checked(2))
    except pandera.errors.SchemaError as error:
        print("'p' must hold probabilities" in str(error))
"""


@pytest.mark.parametrize("threads", ["1", "2", "8"])
def test_many_schemas_at_once_do_not_deadlock(script, threads):
    assert script(SCHEMAS_AT_ONCE, POLARS_MAX_THREADS=threads).split() == ["6", "True"]


def test_a_stream_that_is_left_early_leaves_nothing_behind(script):
    printed = script("""
        from threadpoolctl import threadpool_info
        before = [library["num_threads"] for library in threadpool_info()]
        plan = pl.LazyFrame({"p": np.random.default_rng(0).random(1_000_000)}).calib.rake({"p": 0.3})
        plan.head(1).collect()
        for _ in range(5):
            next(iter(plan.collect_batches()))
        print(before == [library["num_threads"] for library in threadpool_info()][: len(before)])
    """)
    assert printed.split() == ["True"]


@pytest.mark.parametrize(
    "job",
    [
        "rows.calib.score('p', 'y', by='g').collect()",
        "calib.schemas.forecasts('p', 'y').validate(rows).sum().collect()",
        "rows.calib.score('p', 'y', buckets=calib.Quantile()).collect()",
        "rows.calib.score(['p', pl.col('p').sqrt().alias('q')], 'y').collect()",
        "pl.collect_all([rows.calib.score('p', 'y', by='g', rule=rule) for rule in ('brier', 'log')])",
        "rows.calib.rake({'p': 0.3}, by='g').sink_csv('/dev/null', float_precision=17)",
        "rows.calib.rake({'p': 0.3}, by='g').calib.score('p', 'y', by='g').collect()",
    ],
)
def test_peak_memory_does_not_grow_with_the_rows(script, job):
    """24 million more rows would take 400 MB if they were held. The first 24 million fill Polars' own buffers."""
    printed = script(
        f"""
        import resource
        from polars_calib.streaming import spool
        spool.MEMORY_BYTES = 32 << 20
        rng = np.random.default_rng(0)
        columns = {{"p": rng.random(10**6), "y": rng.random(10**6) < 0.5, "g": rng.integers(0, 3000, 10**6)}}
        pl.DataFrame(columns).write_parquet("rows.parquet")
        for copies in (24, 48):
            rows = pl.scan_parquet(["rows.parquet"] * copies)
            {job}
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
        """,
        POLARS_MAX_THREADS="2",
    )
    fewer, more = map(int, printed.split())
    assert more - fewer < 130


def test_sorting_on_disk_needs_few_file_descriptors(script):
    printed = script("""
        import resource
        from polars_calib.streaming import sorting, spool
        spool.MEMORY_BYTES, sorting.PAGE_ROWS = 5_000_000, 100
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        rng = np.random.default_rng(0)
        rows = pl.LazyFrame({"p": rng.random(300_000), "y": rng.random(300_000) < 0.5, "w": 1.0})
        print(rows.calib.score("p", "y", weight="w", buckets=calib.Isotonic()).collect()["n"].item())
    """)
    assert printed.split() == ["300000"]


def test_work_inside_a_callback_is_shared_among_threads(script):
    program = """
        import threading
        from polars_calib.streaming.threads import in_threads

        def meet(batch):
            together = threading.Barrier(2)
            print(sorted(in_threads(lambda _: together.wait(), range(2))))
            return batch

        pl.LazyFrame({"a": [1]}).map_batches(meet).collect(engine="streaming")
    """
    assert script(program, POLARS_MAX_THREADS="2").strip() == "[0, 1]"
