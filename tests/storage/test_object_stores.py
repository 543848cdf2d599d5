"""Every server is a mock on this machine."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen

import boto3
import obstore
import polars as pl
import pytest
from moto.server import ThreadedMotoServer
from polars.testing import assert_frame_equal

import polars_calib as calib
from polars_calib.cli.commands import run
from polars_calib.storage.access import Access
from polars_calib.storage.datasets import Dataset
from polars_calib.storage.listing import find_files
from polars_calib.storage.object_stores import Bucket
from polars_calib.storage.publishing import publishing, read_bytes

ROWS = pl.DataFrame({"county": ["a b", "c/d", "a b", "50%"], "p": [0.2, 0.4, 0.6, 0.8]})


@contextmanager
def serving(handler):
    """Gives the address of a server on this machine."""
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def wrong_server():
    """A second server, which nothing may ask."""
    asked = []

    class Refusing(BaseHTTPRequestHandler):
        def refuse(self):
            asked.append(self.requestline)
            self.send_error(400)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = refuse

    with serving(Refusing) as address:
        yield address
    assert not asked


@pytest.fixture
def taken_server():
    """A server on which every name is a file already. Gives its address and the headers of each request."""
    requests = []

    class Taken(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Length", "4")
            self.send_header("ETag", '"1"')
            self.send_header("Last-Modified", "Wed, 01 Jan 2020 00:00:00 GMT")
            self.end_headers()

    with serving(Taken) as address:
        yield address, requests


@pytest.fixture(scope="module")
def mock_s3():
    """One for all tests, since a plain Polars call keeps to the server that it first met."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def endpoint(mock_s3, monkeypatch, tmp_path, wrong_server):
    settings = {
        "ENDPOINT_URL": mock_s3,
        "REGION": "us-east-1",
        "DEFAULT_REGION": "us-east-1",
        "ACCESS_KEY_ID": "test",
        "SECRET_ACCESS_KEY": "test",
        "EC2_METADATA_DISABLED": "true",
        "METADATA_ENDPOINT": wrong_server,
        "EC2_METADATA_SERVICE_ENDPOINT": wrong_server,
        "CONFIG_FILE": str(tmp_path / "config"),
        "SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
    }
    for name in ("PROFILE", "ENDPOINT", "ENDPOINT_URL_S3", "SESSION_TOKEN"):
        monkeypatch.delenv(f"AWS_{name}", raising=False)
    for name, value in settings.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    yield mock_s3
    urlopen(f"{mock_s3}/moto-api/reset", data=b"").close()


@pytest.fixture
def bucket(endpoint):
    return boto3.Session().resource("s3", endpoint_url=endpoint).create_bucket(Bucket="data")


@pytest.fixture
def executor():
    with ThreadPoolExecutor(2) as executor:
        yield executor


def names_in(bucket):
    return sorted(item.key for item in bucket.objects.all())


def test_object_storage(bucket, voters):
    expected = voters.calib.rake({"turnout": 0.5}, by="county")
    for number, part in enumerate(voters.iter_slices(7000)):
        part.write_parquet(f"s3://data/in/{number}.parquet")
    bucket.put_object(Key="targets.csv", Body=b"turnout\n0.5\n")
    options = ["--targets", "s3://data/targets.csv", "--by", "county"]
    assert (
        run(
            ["rake", "s3://data/in/*.parquet", "s3://data/out.parquet", *options, "--save-fit", "s3://data/fit.parquet"]
        )
        == 0
    )
    assert (
        run(["apply", "s3://data/in", "s3://data/out", "--fit", "s3://data/fit.parquet", "--partition-by", "age"]) == 0
    )
    for path in ("s3://data/out.parquet", "s3://data/out/"):
        assert_frame_equal(pl.read_parquet(path).sort("voter"), expected)
    before = {item.key: item.e_tag for item in bucket.objects.all() if item.size}
    voters.with_columns(turnout=7).write_parquet("s3://data/in/1.parquet")
    for path in ("s3://data/out.parquet", "s3://data/other"):
        assert run(["apply", "s3://data/in/1.parquet", path, "--fit", "s3://data/fit.parquet"]) == 1
    after = {item.key: item.e_tag for item in bucket.objects.all() if item.size}
    assert after.keys() == before.keys() and after["out.parquet"] == before["out.parquet"]


@pytest.fixture(
    params=["variable", "options", "provider", "profile variable", "profile option", "short profile option"]
)
def options(request, bucket, endpoint, wrong_server, monkeypatch, tmp_path):
    """Each way to name the server, while a weaker setting names the wrong one. The data is there already."""
    ROWS.write_parquet("s3://data/in/0.parquet")
    ROWS.write_parquet("s3://data/taken/part-00000.parquet")
    delta_options = {"aws_endpoint_url": endpoint, "aws_region": "us-east-1", "allow_http": "true"}
    keys = {"aws_access_key_id": "test", "aws_secret_access_key": "test"}
    for mode in ("error", "overwrite"):
        ROWS.write_delta(
            "s3://data/table",
            mode=mode,
            storage_options=delta_options | keys,
            delta_write_options={"partition_by": "county"},
        )
    monkeypatch.setenv("AWS_ENDPOINT_URL", wrong_server)
    if request.param == "variable":
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", endpoint)
        return {}
    if request.param == "options":
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", wrong_server)
        return {"storage_options": {"endpoint_url": endpoint, "max_retries": 1, "timeout": "30s", **keys}}
    if request.param == "provider":
        return {"storage_options": {"aws_endpoint_url": endpoint}, "credential_provider": lambda: (keys, None)}
    name = tmp_path.name  # Polars remembers a profile by its name
    lines = [f"[profile {name}]", f"endpoint_url={endpoint}", "region=us-east-1"]
    lines += [f"{key}={value}" for key, value in keys.items()]
    (tmp_path / "config").write_text("\n".join(lines))
    if request.param == "profile variable":
        monkeypatch.setenv("AWS_PROFILE", name)
        return {}
    if request.param == "short profile option":
        return {"storage_options": {"profile": name}}
    return {"storage_options": {"aws_profile": name}}


@pytest.mark.parametrize("source", ["in", "table"])
def test_every_request_goes_to_the_same_server(options, bucket, executor, source):
    parts = calib.Partitions.scan_parquet(f"s3://data/{source}", executor=executor, **options)
    with pytest.raises(calib.InputError, match="not empty"):
        parts.sink_parquet("s3://data/taken")
    parts.sink_parquet("s3://data/out", partition_by=pl.col("county").alias("county name"))
    written = Dataset("s3://data/out", **options).scan().collect()
    assert_frame_equal(written.sort("p"), ROWS.with_columns(pl.col("county").alias("county name")))
    assert_frame_equal(Dataset(f"s3://data/{source}", **options).scan().collect().sort("p"), ROWS)


@pytest.mark.parametrize("options", ["variable", "profile variable"], indirect=True)
def test_a_plain_polars_scan_meets_that_server_too(options, script):
    """The command line reads CSV files that way. In a new process, Polars remembers no server."""
    assert script("print(pl.read_parquet('s3://data/in/0.parquet').height)") == "4\n"


def test_an_unknown_profile_is_named(endpoint, executor):
    options = {"endpoint_url": endpoint, "region": "us-east-1", "profile": "absent"}
    with pytest.raises(calib.InputError, match=r"Cannot read the AWS settings: .*\(absent\)"):
        calib.Partitions.scan_parquet("s3://data/in", executor=executor, storage_options=options)


def test_missing_credentials_are_explained(endpoint, monkeypatch):
    monkeypatch.setattr(boto3.Session, "get_credentials", lambda _: None)  # a real search ends at a metadata service
    with pytest.raises(calib.InputError, match=r"no AWS credentials.*AWS_PROFILE.*AWS_SKIP_SIGNATURE=true"):
        ROWS.calib.sink_parquet("s3://data/out")


def test_temporary_credentials_come_with_their_token(endpoint, taken_server, monkeypatch):
    address, requests = taken_server
    monkeypatch.setenv("AWS_ENDPOINT_URL", address)
    monkeypatch.setenv("AWS_SESSION_TOKEN", "temporary")
    with pytest.raises(calib.InputError, match="a file has that name"):
        ROWS.calib.sink_parquet("s3://data/out")
    (headers,) = requests
    assert headers["x-amz-security-token"] == "temporary"


def test_the_options_for_one_cloud_do_not_go_to_another(
    bucket, endpoint, executor, taken_server, wrong_server, monkeypatch
):
    address, requests = taken_server
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", address)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "ours")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", "dGVzdA==")
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", wrong_server)
    ROWS.write_parquet("s3://data/in/0.parquet")
    options = {"endpoint": endpoint, "region": "us-east-1", "access_key_id": "test", "secret_access_key": "test"}
    parts = calib.Partitions.scan_parquet("s3://data/in", executor=executor, storage_options=options)
    with pytest.raises(calib.InputError, match="az://data/out: a file has that name"):
        parts.sink_parquet("az://data/out")
    (headers,) = requests
    assert headers["Authorization"].startswith("SharedKey ours:")


def test_a_failed_job_deletes_its_parts(bucket, executor):
    bad = ROWS.lazy().with_columns(p=pl.col("county").cast(pl.Float64))
    with pytest.raises(pl.exceptions.InvalidOperationError):
        calib.Partitions([ROWS, bad, ROWS], executor=executor).sink_parquet("s3://data/out", partition_by="county")
    assert names_in(bucket) == []


def test_a_folder_does_not_take_the_name_of_a_file(bucket):
    bucket.put_object(Key="out", Body=b"theirs")
    with pytest.raises(calib.InputError, match="a file has that name"):
        ROWS.calib.sink_parquet("s3://data/out")


def test_listings_pass_over_markers_and_neighbours(bucket):
    for key in ("in/", "in/empty/", "in/_SUCCESS"):
        bucket.put_object(Key=key, Body=b"")
    for key in ("in/a.parquet", "in/.draft/b.parquet", "in2/c.parquet"):
        bucket.put_object(Key=key, Body=b"rows")
    for source in ("in", "in/", "in/*.parquet", "in/**/[a-c].parquet", "i?/a.parquet", "in/a.parquet"):
        assert Dataset(f"s3://data/{source}").files == ["s3://data/in/a.parquet"]
    assert read_bytes("s3://data/in/a.parquet", 2) == b"ro"
    assert read_bytes("s3://data/in/_SUCCESS", 2) == b""
    with pytest.raises(FileNotFoundError, match="s3://data/absent"):
        read_bytes("s3://data/absent")


def test_a_large_file_is_uploaded_in_chunks(bucket):
    content = bytes(range(256)) * 40_000
    with publishing("s3://data/large") as draft:
        draft.write_bytes(content)
    assert read_bytes("s3://data/large") == content
    assert names_in(bucket) == ["large"]


@pytest.mark.parametrize("source", ["lake", "lake/t/*/*.parquet", "lake/t/g=a", "lake/t/g=a/0.parquet"])
@pytest.mark.parametrize("log, name", [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")])
def test_part_of_a_table_is_refused(bucket, source, log, name):
    for key in (f"lake/t/{log}", "lake/t/g=a/0.parquet", "lake/plain.parquet"):
        bucket.put_object(Key=key, Body=b"content")
    with pytest.raises(calib.InputError, match=name):
        Dataset(f"s3://data/{source}")
    assert Dataset("s3://data/lake/*.parquet").files == ["s3://data/lake/plain.parquet"]


def test_a_role_that_may_list_only_its_own_prefix():
    class Limited(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.endswith("prefix=team%2Fin%2F"):
                self.send_error(403)
                return
            self.send_response(200)
            self.end_headers()
            item = "<Key>team/in/a.parquet</Key><Size>4</Size><LastModified>2020-01-01T00:00:00Z</LastModified>"
            self.wfile.write(f"<ListBucketResult><Contents>{item}</Contents></ListBucketResult>".encode())

        def do_HEAD(self):
            self.send_error(403)  # S3 does not say whether a name outside the prefix exists

    with HTTPServer(("127.0.0.1", 0), Limited) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "region": "us-east-1"}
        access = Access(options | {"access_key_id": "test", "secret_access_key": "test"})
        try:
            assert find_files("s3://data/team/in/", access).files == ["s3://data/team/in/a.parquet"]
            with pytest.raises(PermissionError, match="denied"):
                find_files("s3://data/other/", access)
        finally:
            server.shutdown()


def test_azure_options_reach_the_store(wrong_server):
    options = {"account_name": "ours", "account_key": "dGVzdA==", "endpoint": wrong_server, "timeout": "5s"}
    store = Bucket("az://data/in", Access(options))._store
    signed = obstore.sign(store, "GET", "in/a.parquet", timedelta(minutes=1))  # worked out here, from the key
    assert signed.startswith(f"{wrong_server}/data/in/a.parquet?")


def test_google_options_reach_the_store(wrong_server):
    store = Bucket("gs://data/in", Access({"token": "test", "base_url": wrong_server}))._store
    assert store.config == {"bucket": "data", "bearer_token": "test", "base_url": wrong_server}


def test_other_schemes_are_refused():
    with pytest.raises(calib.InputError, match="gs:// and az://"):
        Dataset("ftp://127.0.0.1/data")


@pytest.mark.parametrize("options", ["variable"], indirect=True)
def test_an_object_is_split_into_ranges_of_rows(options, bucket, executor):
    parts = calib.Partitions.scan_parquet("s3://data/in", executor=executor, partition_rows=1, **options)
    parts.sink_parquet("s3://data/out")
    written = Dataset("s3://data/out", **options)
    assert len(written.files) == ROWS.height
    assert_frame_equal(written.scan().collect().sort("p"), ROWS)
