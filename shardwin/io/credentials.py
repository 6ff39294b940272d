"""Temporary keys for S3 that stay fresh: those of an AWS profile, and of a caller's credential provider."""

import inspect
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from shardwin.errors import ShardwinError, printable
from shardwin.util.display import require

Keys = Mapping[str, Any]

_LONGEST_LIFE = timedelta(minutes=10)
"""botocore hands keys out until they have this long to live, whatever a provider built on it then promises."""


class FreshKeys:
    """obstore asks a provider again shortly before the time that it gave, so that time must not be too late."""

    def __init__(self, provider: Callable[[], Keys], config: Mapping[str, Any]) -> None:
        self._provider = provider
        self.config = dict(config)  # obstore looks for the region here.

    def __call__(self) -> Keys:
        keys = self._provider()
        latest = datetime.now(UTC) + _LONGEST_LIFE
        return {**keys, "expires_at": min(keys.get("expires_at") or latest, latest)}


def with_fresh_keys(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """obstore's options for ours, which may name a `profile`."""
    options = dict(options)
    provider = options.get("credential_provider")
    profile = options.pop("profile", None)
    if profile is not None:
        if (
            not url.startswith("s3")
            or provider
            or options.get("access_key_id")
            or not isinstance(profile, str)
        ):
            raise ShardwinError(
                "The storage option profile names the AWS profile that gives the keys for an s3:// URL. Pass a "
                "name, and no other keys or credential_provider."
            )
        options["credential_provider"] = _of_profile(profile, "region" not in options)
    elif url.startswith("s3") and callable(provider) and not _is_async(provider):
        options["credential_provider"] = FreshKeys(provider, getattr(provider, "config", {}))
    return options


def _of_profile(name: str, with_region: bool) -> FreshKeys:
    require("The storage option profile", "aws", "botocore")
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        session = Session(profile=name)
        credentials = session.get_credentials()
        region = session.get_config_variable("region")
    except BotoCoreError as error:
        # Only the kind is shown: the text may quote what a credential process printed.
        problem = type(error).__name__
    else:
        problem = "" if credentials else "it has no keys"
    if problem:
        raise ShardwinError(
            printable(
                f"The AWS profile {name!r} cannot be used: {problem}. Check ~/.aws/config, or log in again."
            )
        )

    def keys() -> Keys:
        now = credentials.get_frozen_credentials()
        return {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}

    return FreshKeys(keys, {"region": region} if region and with_region else {})


def _is_async(provider: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(provider) or inspect.iscoroutinefunction(type(provider).__call__)
