"""Settles which server and credentials a URL means, once, for Polars, obstore and deltalake alike."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

lazy import boto3
lazy from botocore.exceptions import BotoCoreError
lazy from botocore.session import Session

from polars_calib.errors import InputError

CLOUDS = {"s3": "aws", "gs": "google", "az": "azure", "abfs": "azure", "abfss": "azure"}
_ENDPOINT_OPTIONS = ("endpoint_url_s3", "endpoint_url", "endpoint")
_CREDENTIAL_OPTIONS = {"access_key_id", "web_identity_token_file", "container_credentials_relative_uri"}
# How the names start of the options that only Polars knows, and of those that obstore takes apart from the rest.
_POLARS_OWN_OPTIONS = ("aws_profile", "file_cache_ttl", "max_retries", "retry_", "rate_")
_CLIENT_OPTIONS = (
    "allow_",
    "connect_timeout",
    "default_content_type",
    "disable_system_certificates",
    "http1_",
    "http2_",
    "pool_",
    "proxy_",
    "randomize_addresses",
    "read_timeout",
    "timeout",
    "user_agent",
)
_OBSTORE_CREDENTIAL_NAMES = {
    "aws_access_key_id": "access_key_id",
    "aws_secret_access_key": "secret_access_key",
    "aws_session_token": "token",
    "bearer_token": "token",
    "account_key": "access_key",
}

# As a provider gives them to Polars, with the time of their expiry.
type Credentials = tuple[dict[str, str], int | None]


def is_remote(path: str | Path) -> bool:
    return "://" in str(path)


def cloud_of(url: str) -> str:
    scheme = url.partition("://")[0]
    if scheme not in CLOUDS:
        raise InputError(f"Cannot use {url}: only local paths, s3://, gs:// and az:// are supported here.")
    return CLOUDS[scheme]


@dataclass(frozen=True)
class Access:
    """Polars' two arguments for object stores."""

    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    credential_provider: Any = field(default="auto", repr=False)

    def settled(self, path: str | Path) -> Access:
        """The same with the server spelt out, so that no library or worker looks it up in its own way."""
        if not is_remote(path):
            return Access()
        options = {name.lower(): value for name, value in self.storage_options.items()}
        cloud = cloud_of(str(path))
        if cloud == "aws":
            options = _settled_for_s3(options, self.credential_provider)
        if cloud == "google" and "token" in options:
            options["bearer_token"] = options.pop("token")  # only Polars knows the short name
        return Access(options, self.credential_provider)

    def for_polars(self) -> dict[str, Any]:
        arguments = {"storage_options": dict(self.storage_options) or None}
        if self.credential_provider != "auto":  # Polars calls this argument unstable, so only the user's own goes to it
            arguments["credential_provider"] = self.credential_provider
        return arguments

    def for_obstore(self, url: str) -> dict[str, Any]:
        config = {}
        client_options = {}
        for name, value in self._shared_options().items():
            short_name = name.removeprefix(f"{cloud_of(url)}_")
            if short_name.startswith(_CLIENT_OPTIONS):
                client_options[short_name] = value
            else:
                config[name] = value
        client_options.setdefault("allow_http", "true")  # as Polars does
        arguments: dict[str, Any] = {"config": config, "client_options": client_options}
        provider = self._provider(url)
        if provider is not None:
            arguments["credential_provider"] = lambda: _as_obstore_credentials(provider())
        return arguments

    def for_deltalake(self, url: str) -> dict[str, str]:
        if not is_remote(url):
            return {}
        options = self._shared_options()
        provider = self._provider(url)
        if provider is None:
            return options
        credentials, _ = provider()
        return options | credentials

    def _shared_options(self) -> dict[str, str]:
        options = self.storage_options.items()
        return {name: str(value) for name, value in options if not name.startswith(_POLARS_OWN_OPTIONS)}

    def _provider(self, url: str) -> Callable[[], Credentials] | None:
        """None leaves the credentials to the options and the environment."""
        if callable(self.credential_provider):
            return self.credential_provider
        if self.credential_provider is None or cloud_of(url) != "aws":
            return None
        options = {name.removeprefix("aws_"): value for name, value in self.storage_options.items()}
        unsigned = options.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))
        if str(unsigned).lower() == "true" or _CREDENTIAL_OPTIONS & options.keys():
            return None
        return _ProfileCredentials(options.get("profile"))


DEFAULT_ACCESS = Access()


def _settled_for_s3(given: Mapping[str, Any], provider: Any) -> dict[str, Any]:
    """Options come first. The rest is in Polars' order, so that a plain `pl.scan_parquet` meets the same server."""
    options = {name.removeprefix("aws_"): value for name, value in given.items()}
    profile_name = _first(options.get("profile"), getattr(provider, "profile_name", None))
    profile = _aws_profile(profile_name)
    endpoint = _first(
        *[options.pop(name, None) for name in _ENDPOINT_OPTIONS],
        os.environ.get("AWS_ENDPOINT_URL_S3"),
        profile.get("endpoint_url"),
        os.environ.get("AWS_ENDPOINT_URL"),
        os.environ.get("AWS_ENDPOINT"),
    )
    region = _first(
        options.pop("region", None),
        os.environ.get("AWS_REGION"),
        os.environ.get("AWS_DEFAULT_REGION"),
        profile.get("region"),
        options.pop("default_region", None),
    )
    settled = {name: value for name, value in given.items() if name.removeprefix("aws_") in options}
    if "profile" in settled:
        settled["aws_profile"] = settled.pop("profile")
    if endpoint:
        # Both, or the environment's AWS_ENDPOINT_URL_S3 would win over the option.
        settled["aws_endpoint_url"] = endpoint
        settled["aws_endpoint_url_s3"] = endpoint
        if endpoint.startswith("http://") and "allow_http" not in options:
            settled["allow_http"] = "true"  # Polars assumes it, but deltalake does not
    if region:
        settled["aws_region"] = region
    return settled


def _first(*candidates: str | None) -> str | None:
    return next(filter(None, candidates), None)


def _aws_profile(name: str | None) -> dict[str, Any]:
    try:
        return Session(profile=name).get_scoped_config()
    except BotoCoreError as error:
        raise InputError(f"Cannot read the AWS settings: {error}.") from error


class _ProfileCredentials:
    """What boto3 finds, which is also where Polars looks."""

    LIFETIME_SECONDS = 600  # boto3 renews temporary credentials at least this long before they expire

    def __init__(self, profile: str | None) -> None:
        self._credentials = boto3.Session(profile_name=profile).get_credentials()
        if self._credentials is None:
            raise InputError(
                "There are no AWS credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. "
                "For a public bucket, set AWS_SKIP_SIGNATURE=true."
            )

    def __call__(self) -> Credentials:
        current = self._credentials.get_frozen_credentials()
        credentials = {"aws_access_key_id": current.access_key, "aws_secret_access_key": current.secret_key}
        if current.token:
            credentials["aws_session_token"] = current.token
        return credentials, int(datetime.now(UTC).timestamp()) + self.LIFETIME_SECONDS


def _as_obstore_credentials(credentials: Credentials) -> dict[str, Any]:
    values, expiry = credentials
    renamed = {_OBSTORE_CREDENTIAL_NAMES[name]: value for name, value in values.items()}
    if expiry is None:
        return {**renamed, "expires_at": None}
    return {**renamed, "expires_at": datetime.fromtimestamp(expiry, tz=UTC)}
