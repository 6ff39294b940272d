"""URLs, and the `storage_options` that go with them, which may hold credentials and so are never shown."""

import math
import numbers
import os
import pickle
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from typing import Any

from shardwin.errors import ShardwinError, listing, printable, whole_number

SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")

_URL = re.compile(r"([a-z][a-z0-9+.-]+)://([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_SECRET_NAME = re.compile(r"key|secret|token|password|sas|service_account|header|proxy", re.IGNORECASE)
_URL_SECRETS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")
_OURS = {"timeout": 20.0, "retry_seconds": 60.0, "concurrency": 64}

_known: dict[str, dict[str, Any]] = {}
_travelling = ContextVar("travelling", default=False)


def is_url(path: object) -> bool:
    return isinstance(path, str) and _URL.match(path) is not None


def split_url(url: str) -> tuple[str, str]:
    """The bucket's URL and the key in it, which is taken literally. No error repeats the URL."""
    match = _URL.fullmatch(url)
    assert match is not None
    scheme = match[1].lower()
    bucket = match[2]
    key = match[3].strip("/")
    if scheme not in SCHEMES:
        raise ShardwinError(
            f"URLs that begin with {scheme}:// are not supported, only {listing(SCHEMES)}. For a server that "
            "speaks S3, use s3://BUCKET/PATH with the storage option endpoint; for a local folder, its path."
        )
    container = scheme.startswith("abfs") and re.fullmatch(r"[\w-]+@[\w.-]+", bucket)
    if not (container or re.fullmatch(r"[\w.-]+", bucket)) or re.search(r"\?[^/=]*=", key):
        raise ShardwinError(
            f"A URL must be {scheme}://BUCKET/PATH, with no keys, port or query, since it is shown in messages. "
            "Give those as storage_options or in the environment."
        )
    if key and (not key.isprintable() or {"", ".", ".."} & set(key.split("/"))):
        raise ShardwinError(
            "The path in a URL may not hold '//', '.', '..' or control characters. Simplify it."
        )
    return f"{scheme}://{bucket}", key


def cloud_variables() -> dict[str, str]:
    """The part of the environment that configures obstore."""
    return {name: v for name, v in os.environ.items() if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))}


@contextmanager
def credentials_travel() -> Iterator[None]:
    """Let credentials into what this thread pickles in the block, which goes to a cluster and not to a file."""
    before = _travelling.set(True)
    try:
        yield
    finally:
        _travelling.reset(before)


class Access:
    """Checked `storage_options`.

    Frameworks pickle a model's arguments into checkpoints, datasets included. So a pickle holds only a `token`
    for the options, unless it is made for a child process or in `credentials_travel`.
    """

    def __init__(self, token: str, carried: bool = False) -> None:
        self.token = token
        self._carried = carried

    @classmethod
    def of(cls, given: Mapping[str, Any] | None) -> "Access":
        if given is not None and not isinstance(given, Mapping):
            raise ShardwinError(f"storage_options must be a dict, not a {type(given).__name__}.")
        if not given:
            return cls("")
        options = {name: dict(v) if isinstance(v, Mapping) else v for name, v in given.items()}
        _check(options)
        token = next((token for token, known in list(_known.items()) if known == options), uuid.uuid4().hex)
        _known[token] = options
        return cls(token)

    def __reduce__(self) -> tuple[Any, ...]:
        # A cluster's scheduler unpickles a task and pickles it again, out of our sight.
        if self._carried or _travelling.get():
            return _arrive, (self.token, _known.get(self.token), True)
        return Access, (self.token,)

    def __repr__(self) -> str:
        return "<storage_options>"

    @property
    def obstore_options(self) -> dict[str, Any]:
        return {name: value for name, value in self._options().items() if name not in _OURS}

    def setting(self, name: str) -> float:
        return float(self._options().get(name, _OURS[name]))

    def gives(self, name: str) -> bool:
        return name in self._options()

    def scrub(self, text: str) -> str:
        """Return `text` from a library or a server, without the credentials that it may quote."""
        secrets = {*_secrets(self._options()), *_secrets(cloud_variables())}
        for secret in sorted((secret for secret in secrets if len(secret) > 3), key=len, reverse=True):
            text = text.replace(secret, "***")
        return printable(_URL_SECRETS.sub("", text))

    def _options(self) -> dict[str, Any]:
        if self.token and self.token not in _known:
            raise ShardwinError(
                "This corpus was pickled in another process, and storage_options are left out of pickles "
                "because they may hold credentials. Open it again here, or configure access in the environment."
            )
        return _known.get(self.token, {})


def _arrive(token: str, options: dict[str, Any] | None, carried: bool) -> Access:
    if options is not None:
        _known.setdefault(token, options)
    return Access(token, carried)


def _for_child(access: Access) -> tuple[Any, ...]:
    options = _known.get(access.token)
    try:
        ForkingPickler.dumps((options or {}).get("credential_provider"))
    except (pickle.PicklingError, TypeError, AttributeError):
        raise ShardwinError(
            "The credential_provider cannot be pickled, and so cannot reach another process. For an AWS profile, "
            'pass the storage option profile="NAME" in its place. Any other provider must be a function or an '
            "object that pickle takes."
        ) from None
    return _arrive, (access.token, options, False)


ForkingPickler.register(Access, _for_child)


def _check(options: Mapping[str, Any]) -> None:
    for name in ("timeout", "retry_seconds"):
        value = options.get(name, 1)
        usable = (
            isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= float(value) < math.inf
        )
        if not usable or (name == "timeout" and not value):
            raise ShardwinError(
                f"The storage option {name} must be a positive number of seconds, not {value!r}."
            )
    whole_number("The storage option concurrency", options.get("concurrency", 1), 1)
    if "retry_config" in options or "prefix" in options:
        raise ShardwinError(
            "The storage options retry_config and prefix are not taken. Use retry_seconds, and the URL's path."
        )


def _secrets(options: Mapping[str, Any], hidden: bool = False) -> Iterator[str]:
    for name, value in options.items():
        secret = hidden or bool(_SECRET_NAME.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str):
            yield value
