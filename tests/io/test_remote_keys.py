"""Temporary keys: when they run out, and those of an AWS profile."""

import json
import re
from datetime import UTC, datetime, timedelta
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import shardwin as sw
from shardwin.ingest import ingest
from shardwin.io import streams
from shardwin.io.credentials import with_fresh_keys
from shardwin.io.opening import open_storage
from tests.ingest.helpers import recording, write
from tests.io.remote_tools import launch, output_of
from tests.s3_proxy import answer
from tests.s3_server import KEYS


@pytest.fixture
def profile(s3, tmp_path, monkeypatch):
    """Its keys come from a process and run out, like those of a role or of single sign-on."""
    pytest.importorskip("botocore")
    keys = {"AccessKeyId": KEYS["access_key_id"], "SecretAccessKey": KEYS["secret_access_key"]}
    expiry = (datetime.now(UTC) + timedelta(minutes=20)).isoformat()
    printed = write(tmp_path / "keys.json", json.dumps({"Version": 1, "Expiration": expiry, **keys}))
    config = f"[profile lab]\nregion = eu-west-3\ncredential_process = cat {printed}\n"
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write(tmp_path / "config", config)))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    return {"endpoint": s3.endpoint, "profile": "lab"}


@pytest.mark.parametrize("after", ["GET", "HEAD", "/features/c/"])
def test_keys_that_expire_sooner_than_promised_are_asked_for_again(s3, tmp_path, after):
    """The answer to a HEAD has no body, and so does not say why it refuses."""
    asked = []

    def provider():
        asked.append(True)
        return {**KEYS, "token": None, "expires_at": datetime.now(UTC) + timedelta(hours=1)}

    def fault(request):
        if after in f"{request.method} {request.path}" and not s3.faults:
            asked.clear()
        elif not s3.faults or asked:
            return None
        bare = b"HTTP/1.1 400 Bad Request\r\nContent-Length: 0\r\n\r\n"
        return bare if request.method == "HEAD" else answer(400, "ExpiredToken")

    s3.fault = fault
    options = {"endpoint": s3.endpoint, "credential_provider": provider}
    ingest(write(tmp_path / "a.npy", recording(0)), s3.url, storage_options=options)
    assert s3.faults
    assert sw.open(s3.url, storage_options=options).read(0).tolist() == recording(0).tolist()


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(streams, "PIECE_BYTES", 5 * 2**20)  # The least that S3 takes.


def upload_while_keys_expire(s3, expiring, renewals_help=True):
    """Write an object of three pieces. The server refuses the keys from the request on whose head has `expiring`."""
    asked = []

    def provider():
        asked.append(True)
        return {**KEYS, "token": None, "expires_at": datetime.now(UTC) + timedelta(hours=1)}

    def fault(request):
        if not s3.faults and re.search(expiring, request.head):
            asked.clear()
        elif not s3.faults or (asked and renewals_help):
            return None
        return answer(400, "ExpiredToken")

    s3.faults.clear()
    s3.fault = fault
    data = np.random.default_rng(0).bytes(2 * streams.PIECE_BYTES + 5)
    with open_storage(s3.url, {"endpoint": s3.endpoint, "credential_provider": provider}).create("a") as file:
        for start in range(0, len(data), 10**6):
            file.write(data[start : start + 10**6])
    return data


@pytest.mark.parametrize("expiring", [r"\?uploads", "partNumber=2&", "partNumber=3&", "POST .*uploadId"])
def test_keys_that_expire_during_a_multipart_upload_are_renewed(s3, small_pieces, expiring):
    data = upload_while_keys_expire(s3, expiring)
    assert s3.faults and s3.bucket.get(f"{s3.prefix}/a").bytes() == data


def test_an_upload_fails_whole_if_new_keys_are_refused_too(s3, small_pieces):
    with pytest.raises(PermissionError, match="Get new temporary keys"):
        upload_while_keys_expire(s3, "partNumber=2&", renewals_help=False)
    assert not s3.bucket.list(s3.prefix).collect()


def test_an_upload_needs_a_temporary_file_only_to_begin_again(s3, small_pieces, monkeypatch):
    monkeypatch.setattr(streams.tempfile, "TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    assert upload_while_keys_expire(s3, "never") == s3.bucket.get(f"{s3.prefix}/a").bytes()
    s3.bucket.delete(f"{s3.prefix}/a")
    with pytest.raises(PermissionError, match="ExpiredToken"):
        upload_while_keys_expire(s3, "partNumber=2&")


def test_fixed_keys_that_have_expired_are_named(s3, s3_twins):
    s3.fault = lambda request: answer(400, "ExpiredToken") if "dummy-old" in request.head else None
    with pytest.raises(sw.ShardwinError, match=r"ExpiredToken.*Get new temporary keys") as caught:
        sw.open(s3_twins["none"][1], storage_options=s3.options | {"session_token": "dummy-old"})
    assert "region" not in str(caught.value)
    assert sw.open(s3_twins["none"][1], storage_options=s3.options).rows == 48_000


def test_a_profile_reaches_another_process_where_a_boto3_provider_cannot(s3, s3_twins, profile):
    session = pytest.importorskip("boto3").Session(profile_name="lab")
    provider = pytest.importorskip("obstore.auth.boto3").Boto3CredentialProvider(session)
    url = s3_twins["none"][1]
    fresh = with_fresh_keys(url, {"credential_provider": provider})["credential_provider"]
    assert fresh()["expires_at"] <= datetime.now(UTC) + timedelta(minutes=10)
    corpus = sw.open(url, storage_options={"endpoint": s3.endpoint, "credential_provider": provider})
    with pytest.raises(sw.ShardwinError, match='storage option profile="NAME"'):
        ForkingPickler.dumps(corpus)
    sent = bytes(ForkingPickler.dumps(sw.open(url, storage_options=profile)))
    assert b"dummy-" not in sent
    s3.requests.clear()
    code = "import pickle; print(int(pickle.loads(bytes.fromhex(arguments[0])).read(1)[0, 0]))"
    assert output_of(launch(code, sent.hex())) == "100000\n"
    assert "/eu-west-3/" in s3.requests[0].head


@pytest.mark.parametrize(
    ("more", "words"), [({"profile": "typo"}, "ProfileNotFound"), (KEYS, "no other keys")]
)
def test_a_profile_that_cannot_be_used(s3, profile, more, words):
    with pytest.raises(sw.ShardwinError, match=words):
        sw.open(s3.url, storage_options=profile | more)
    assert not s3.requests
