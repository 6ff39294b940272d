"""Credentials go to the server and to the processes that need them, and nowhere else."""

import copy
import io
import json
import logging
import pickle
import traceback

import numpy as np
import pytest
import torch

import shardwin as sw
from tests.io.remote_tools import dataset, epoch, launch, output_of
from tests.s3_proxy import answer
from tests.s3_server import KEYS


def assert_clean(content):
    text = content.decode("latin-1") if isinstance(content, bytes) else content
    assert text and "dummy-" not in text


def test_not_in_logs_reprs_states_pickles_or_the_cache(s3, s3_twins, tmp_path, caplog):
    with caplog.at_level(logging.DEBUG):
        corpus = sw.open(s3_twins["none"][1], storage_options=s3.options, cache=tmp_path, cache_size="1GB")
        data = dataset(corpus)
        next(iter(data))
        data.close()
    checkpoint, snapshot = io.BytesIO(), corpus._view.snapshot
    torch.save({"hyper_parameters": {"corpus": corpus}, "data": data.state_dict()}, checkpoint)
    shown = (corpus, data, snapshot.parts[0], vars(snapshot.storage), data.report(), caplog.text)
    assert_clean(repr(shown) + json.dumps(data.state_dict()))
    assert_clean(checkpoint.getvalue())
    assert_clean(b"".join(bytes(path) + path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()))


def test_a_pickle_works_in_its_own_process_and_says_why_not_elsewhere(s3, s3_twins):
    folder, url = s3_twins["none"]
    corpus = sw.open(url, storage_options=s3.options)
    for twin in (pickle.loads(pickle.dumps(corpus)), copy.deepcopy(corpus)):
        np.testing.assert_array_equal(twin.read(1), sw.open(folder).read(1))
    code = """
import pickle
try:
    pickle.loads(bytes.fromhex(arguments[0])).read(0)
except sw.ShardwinError as error:
    print(error)
"""
    assert "left out of pickles" in output_of(launch(code, pickle.dumps(corpus).hex()))


def test_they_reach_the_workers_of_a_cluster(s3, s3_twins):
    distributed = pytest.importorskip("distributed")
    folder, url = s3_twins["none"]
    loopback = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    loopback["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=4, **loopback) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        remote = epoch(sw.open(url, storage_options=s3.options), client=client, memory="1GB")
    assert remote == epoch(sw.open(folder), memory="1GB")


@pytest.mark.parametrize("status", [400, 403, 404, 503])
def test_not_in_errors_when_the_server_quotes_them(s3, status):
    options = s3.options | {"session_token": "dummy-token", "retry_seconds": 0}
    s3.fault = lambda request: answer(status, "SignatureDoesNotMatch", request.head)
    with pytest.raises(sw.ShardwinError) as caught:
        sw.open(s3.url, storage_options=options)
    assert "dummy-token" in s3.requests[0].head
    error = caught.value
    while error:
        assert_clean(repr(error) + "".join(traceback.format_exception(error)))
        error = error.__cause__ or error.__context__


def test_not_in_errors_about_the_arguments(s3):
    secret = KEYS["secret_access_key"]
    for url, options in [
        (f"s3://id:{secret}@bucket/a", s3.options),
        (f"s3://id:a/{secret}@bucket/a", s3.options),
        (f"s3://bucket/a?X-Amz-Signature={secret}", s3.options),
        (f"https://id:{secret}@127.0.0.1/a", s3.options),
        (s3.url, json.dumps(s3.options)),
        (s3.url, s3.options | {"secret_access_key": "dummy-wrong"}),
        (s3.url, s3.options | {"aws_secret_access_key": secret.encode()}),
        (s3.url, s3.options | {"client_options": {"timeout": secret}}),
    ]:
        with pytest.raises(sw.ShardwinError) as caught:
            sw.open(url, storage_options=options)
        assert_clean("".join(traceback.format_exception(caught.value)))
