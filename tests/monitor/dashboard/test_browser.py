"""The page in a real browser, while two ranks train."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shardwin as sw
from shardwin.store.schema import DEFAULT_LABELS, LabelSet
from tests.browser import find_chromium, open_tab
from tests.stores import positions, write_store

LABELS = ("<img src=x onerror='window.ran=1'>", "</script><script>window.ran=1</script>", "$$\\frac 1 2$$")
TEXT = """(function text(node) {
    const inside = [...(node.shadowRoot ?? node).childNodes].filter(child => child.nodeName != 'STYLE');
    return node.nodeType == Node.TEXT_NODE ? node.data : inside.map(text).join(' ');
})(document.querySelector('.content'))"""


def data_of(name):
    return f"Bokeh.documents[0].get_model_by_name('{name}').data"


def curve_of(rank, name):
    return f"[...{data_of('curves')}.{name}].filter((_, row) => {data_of('curves')}.dataset[row] == '{rank}')"


def train(data, stop):
    while True:
        for _ in data:
            if stop.wait(0.02):
                return


def test_the_page_is_live_and_names_stay_text(tmp_path):
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "needs chromium, or CHROMIUM set to it"
        )
    labels, sets = np.arange(40_000, dtype=np.int32) // 50 % 3, (LabelSet(DEFAULT_LABELS, LABELS),)
    path = write_store(tmp_path / "s", [positions(0, 40_000, 8)], [labels], chunk_rows=128, label_sets=sets)
    stop = threading.Event()
    with sw.dashboard(port=0, quiet=True) as client, ThreadPoolExecutor(2) as pool:
        ranks = [
            sw.WindowDataset(sw.open(path), 16, 32, memory="400kB", rank=rank, world_size=2, client=client)
            for rank in range(2)
        ]
        link = client.dashboard_link.replace("status", "shardwin")
        with open_tab(link) as tab:
            tab.until(f"{TEXT}.includes('No dataset has begun')")
            runs = [pool.submit(train, data, stop) for data in ranks]
            try:
                look(tab)
            finally:
                stop.set()
            events = tab.events
        for run in runs:
            run.result()
    assert not [event for event in events if event["method"] == "Runtime.exceptionThrown"]
    urls = [e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent"]
    assert urls and all(url.startswith((link.removesuffix("shardwin"), "data:")) for url in urls), urls


def look(tab):
    for rank in ("rank 0", "rank 1"):
        seen = tab.until(f"{curve_of(rank, 'time')}.length")
        tab.until(f"{curve_of(rank, 'time')}.length > {seen} && {TEXT}.includes('{rank}')")
        for name in ("read_mb_per_second", "windows_per_second", "wait_share", "buffer_fill", "progress"):
            tab.until(f"Math.max(...{curve_of(rank, name)}) > 0")
    tab.until(f"{TEXT}.includes('Training waited')")
    bars = tab.until(f"{data_of('classes')}.label.length == 6 && {data_of('classes')}")
    assert bars["label"] == [*LABELS] * 2 and sum(bars["share"]) == pytest.approx(2)
    # The pointer goes along the class bars, where a tooltip shows each label in full.
    unseen, deadline = set(LABELS), time.monotonic() + 90
    while unseen:
        assert time.monotonic() < deadline, unseen
        for x in range(930, 1240, 30):
            tab.call("Input.dispatchMouseEvent", type="mouseMoved", x=x, y=620)
            shown = tab.value(TEXT.replace("document.querySelector('.content')", "document.body"))
            unseen -= {label for label in LABELS if label in shown}
    assert tab.value("window.ran") is None
    assert len(tab.screenshot()) > 20_000
