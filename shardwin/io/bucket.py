"""One process's connection to a bucket: time-outs, retries, and errors that are safe to show.

obstore's own retries serve only uploads. They go on after the caller has left, and they repeat neither a
listing that is cut short nor a conditional write that times out.
"""

import errno
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from functools import cached_property
from typing import Any, TypeVar

from shardwin.errors import ShardwinError
from shardwin.io import cancellable, obstore_fork
from shardwin.io.access import Access
from shardwin.io.credentials import with_fresh_keys
from shardwin.util.threads import raise_if_abandoned

T = TypeVar("T")

PIECE_BYTES = 2**23

_SLOWEST_BYTES_PER_SECOND = 2**16
_BRIEF_SECONDS = 2.0
_STATUS = re.compile(r"status code: ((\d{3})[^:]*)")
_CODE = re.compile(r"<Code>(\w{1,60})</Code>")
_CAUSE = re.compile(r'message: "([^"]*)"|\b(TimedOut|InvalidCertificate)\b')
_SERVER = re.compile(r"https?://[^/\s]+")
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
_BAD_KEYS = ("InvalidToken", "InvalidAccessKeyId", "InvalidSecurity")
_S3_CREDENTIALS = re.compile(r"access_key_id|skip_signature|credential|web_identity", re.IGNORECASE)


class Conflict(OSError):
    """A conditional write found another object than it expected."""


class PastTheEnd(OSError):
    """A range begins beyond the end of its object."""


class TransientFailure(OSError):
    """A failure that may pass. The request may or may not have taken effect."""


class Overloaded(TransientFailure):
    """The server has answered, so it is there, but it cannot serve the request now."""


class KeysExpired(PermissionError):
    """Temporary keys have run out. A new connection asks for new ones."""


class Bucket:
    """Failures are OSErrors whose text holds no credentials, and that are chained to nothing that does."""

    def __init__(self, url: str, access: Access, reached_before: bool) -> None:
        self._url = url
        self._access = access
        self._timeout = access.setting("timeout")
        self._retry_seconds = access.setting("retry_seconds")
        self.store = self._connect({"max_retries": 0}, self._timeout)
        self._renewal = threading.Lock()
        self._jitter = random.Random()
        self._worth_waiting_for = reached_before or access.gives("retry_seconds")
        self._given_up_until = -math.inf
        self._usual_seconds = 0.25

    @property
    def endpoint(self) -> str:
        """What tells this bucket from another of the same name."""
        names = ("endpoint", "endpoint_url", "endpoint_url_s3", "account_name")
        settings = {**self.store.config, **os.environ}
        return repr(sorted(str(value) for name, value in settings.items() if name.lower().endswith(names)))

    @property
    def renews_keys(self) -> bool:
        return self._access.gives("profile") or self._access.gives("credential_provider")

    @cached_property
    def upload_store(self) -> Any:
        """The connection for large uploads.

        Only obstore can repeat a single piece, and it counts sending as silence.
        """
        retries = {
            "max_retries": 1000,
            "retry_timeout": timedelta(seconds=self._retry_seconds),
            "backoff": {"max_backoff": timedelta(seconds=5)},
        }
        return self._connect(retries, self._time_limit(PIECE_BYTES))

    def request(self, call: Callable[[Any], T], size: int = 0, *, hedge: bool = False) -> T:
        """Return `call(store)`, which moves about `size` bytes.

        It is repeated while it fails in a way that may pass.

        With `hedge`, a call that takes unusually long is made a second time, and the first answer counts.
        """
        is_given_up = time.monotonic() < self._given_up_until
        first_failure = None
        attempts = 0
        began = time.monotonic()
        renewed = False
        while True:
            store = self.store
            result, error = self.attempt(call, size, hedge)
            failure = error and self.explain(error)
            attempts = attempts + 1
            del error  # Its text may hold credentials, and debuggers show the locals of a traceback.
            if isinstance(failure, KeysExpired) and not renewed:
                self.reconnect(store)
                renewed = True
                continue
            if not isinstance(failure, TransientFailure):
                break
            self._worth_waiting_for |= isinstance(failure, Overloaded)
            # A server that has never answered is more likely mistyped than restarting. And once one has been
            # given up, the requests that tidy up must not each wait as long again.
            is_patient = self._worth_waiting_for and not is_given_up
            patience = self._retry_seconds if is_patient else min(self._retry_seconds, _BRIEF_SECONDS)
            first_failure = first_failure or time.monotonic()
            if (left := first_failure + patience - time.monotonic()) <= 0:
                if is_patient:
                    self._given_up_until = time.monotonic() + self._retry_seconds
                raise TransientFailure(
                    f"{failure}, {attempts} times in {time.monotonic() - began:.0f} s. Check the server and the "
                    "endpoint, or wait longer with the storage option retry_seconds"
                )
            cancellable.pause(min(0.01 * 3 ** min(attempts - 1, 6) * self._jitter.uniform(0.5, 1), left))
        self._worth_waiting_for = True
        self._given_up_until = -math.inf
        if failure:
            raise failure
        value: T = result
        return value

    def explain(self, error: BaseException) -> OSError:
        """Return an error that is safe to show.

        Only the status and the code of a server's answer are kept, since S3 quotes keys and tokens back.
        """
        text = str(error)
        kind = type(error).__name__
        status = _STATUS.search(text)
        server = _SERVER.search(text)
        code = found[1] if (found := _CODE.search(text)) else None
        who = self._access.scrub(server[0]) if server else "the server"
        said = f"{who} answers {status[1] if status else kind}" + (f" ({code})" if code else "")
        number = int(status[2]) if status else 0
        if number == 404 and code in ("NoSuchBucket", "ContainerNotFound"):
            return OSError(f"{said}. Check the bucket's name, or create the bucket")
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, said)
        if number == 409 and code == "ConditionalRequestConflict":
            return TransientFailure(said)
        if kind in ("PreconditionError", "AlreadyExistsError"):
            return Conflict(said)
        if number == 416:
            return PastTheEnd(said)
        if code in _EXPIRED or (number == 400 and code is None):  # The answer to a HEAD gives no reason.
            advice = "" if code else "Check the region and the endpoint, and whether the keys have expired. "
            return KeysExpired(
                f"{said}. {advice}Get new temporary keys; with the storage option profile or credential_provider "
                "they are renewed during a run"
            )
        if number in (401, 403) or code in _BAD_KEYS:
            return PermissionError(f"{said}. Check the credentials and their rights")
        if number in (408, 429) or (number >= 500 and number != 501) or code == "RequestTimeout":
            return Overloaded(said)
        if number:
            return OSError(f"{said}. Check the region, the endpoint and the other storage_options")
        if isinstance(error, TimeoutError) or "HttpError" in text:
            cause = _CAUSE.search(text)
            why = f" ({self._access.scrub(cause[1] or cause[2])})" if cause else ""
            return TransientFailure(f"{who} gives no complete answer{why}")
        return OSError(f"{kind}: {self._access.scrub(text.partition(chr(10))[0])[:300]}")

    def reconnect(self, expired: Any) -> None:
        """Replace the `expired` store, which would keep its keys as long as they were promised. One thread does so."""
        with self._renewal:
            if self.store is expired:
                vars(self).pop("upload_store", None)
                self.store = self._connect({"max_retries": 0}, self._timeout)

    def _time_limit(self, size: int) -> float:
        """Seconds after which a transfer is given up although it has never been silent for `timeout`."""
        return 2 * self._timeout + size / _SLOWEST_BYTES_PER_SECOND

    def attempt(self, call: Callable[[Any], Any], size: int, hedge: bool = False) -> cancellable.Outcome:
        """Make one try at what `request` repeats, and return its result or its error."""
        raise_if_abandoned()
        inbox = cancellable.Inbox()
        began = time.monotonic()
        most = self._time_limit(size)
        cancellable.start(lambda: call(self.store), inbox)
        outcome = cancellable.wait(inbox, min(max(4 * self._usual_seconds, 0.25), most) if hedge else most)
        if hedge and outcome is None:
            cancellable.start(lambda: call(self.store), inbox)
            outcome = cancellable.wait(inbox, most)
            if outcome and outcome[1]:
                outcome = cancellable.wait(inbox, most) or outcome
        if hedge and outcome and not outcome[1]:
            self._usual_seconds += (time.monotonic() - began - self._usual_seconds) / 16  # A moving mean.
        return outcome or (None, TimeoutError())

    def _connect(self, retries: dict[str, Any], timeout: float) -> Any:
        options = with_fresh_keys(self._url, self._access.obstore_options)
        silence = timedelta(seconds=timeout)
        obstore = obstore_fork.obstore()
        _require_credentials(self._url, options)
        try:
            endpoints = (v for name, v in {**os.environ, **options}.items() if _names_endpoint(name))
            client = {
                "allow_http": any(str(endpoint).startswith("http://") for endpoint in endpoints),
                "connect_timeout": min(silence, timedelta(seconds=5)),
                "read_timeout": silence,
                "timeout": timedelta(hours=1),
                **options.pop("client_options", {}),
            }
            return obstore.store.from_url(self._url, client_options=client, retry_config=retries, **options)
        except Exception as error:
            problem = self._access.scrub(str(error).partition("\n")[0]).rstrip(".")
        raise ShardwinError(
            f"The storage_options do not suit {self._url}: {problem}. They are those of obstore, such as "
            "endpoint, region, access_key_id, secret_access_key and skip_signature."
        )


def _names_endpoint(name: str) -> bool:
    return bool(re.fullmatch(r"(aws_|azure_(storage_)?)?endpoint(_url(_s3)?)?", name, re.IGNORECASE))


def _require_credentials(url: str, options: dict[str, Any]) -> None:
    """Unlike AWS's own libraries, obstore would ask the metadata service although told not to."""
    if url.startswith("s3") and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        variables = [name for name in os.environ if name.startswith("AWS_") and not name.endswith("S_FILE")]
        given = [name for name, value in {**options, **options.get("config", {})}.items() if value]
        if not any(_S3_CREDENTIALS.search(name) for name in (*variables, *given)):
            raise ShardwinError(
                f"There are no credentials for {url}, and AWS_EC2_METADATA_DISABLED is set. Give the storage "
                "options access_key_id and secret_access_key, or skip_signature=True for a public bucket."
            )


_buckets: dict[tuple[str, str, int], Bucket] = {}
_lock = threading.Lock()


def connect(url: str, access: Access, environment: int, reached_before: bool) -> Bucket:
    """Connections are shared within a process, as far as they were asked for in the same `environment`.

    `reached_before`: another process has opened the store, so a server that does not answer is worth waiting for.
    """
    with _lock:
        if (name := (url, access.token, environment)) not in _buckets:
            _buckets[name] = Bucket(url, access, reached_before)
        return _buckets[name]


def _after_fork() -> None:
    global _buckets, _lock
    obstore_fork.keep(_buckets)
    _buckets = {}
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
