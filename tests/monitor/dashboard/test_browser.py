"""The page in a real browser. With SHARDWIN_SCREENSHOTS set to a folder, each test leaves its last view there."""

import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import combinations, islice
from pathlib import Path

import distributed
import numpy as np
import pytest

import shardwin as sw
from shardwin.cli import main
from shardwin.ingest import ingest, verify
from shardwin.store.schema import DEFAULT_LABELS, LabelSet
from tests.browser import find_chromium, open_tab
from tests.monitor.dashboard.samples import dataset_sample, shared_cluster
from tests.stores import positions, write_store

MARKUP = ("<img src=x onerror='window.ran=1'>", "</script><script>window.ran=1</script>", "$$\\frac 1 2$$")
LABELS = (*MARKUP, *(f"fault on the outer race of the bearing of pump {number}" for number in range(37)))

# Bokeh draws into shadow trees, which a plain query does not enter.
FIND = """(function find(selector, node = document) {
    const hosts = [...node.querySelectorAll('*')].filter(element => element.shadowRoot);
    return [...node.querySelectorAll(selector), ...hosts.flatMap(host => find(selector, host.shadowRoot))];
})"""
TICKS = """(function ticks(view) {
    if (view.model.type == 'LinearAxis')
        return [view.compute_labels(view.tick_coords.major[view.dimension]).items.map(box => box.text)];
    return [...view.children()].flatMap(ticks);
})(Object.values(Bokeh.index)[0])"""
BANNER = "document.querySelector('#banner:not([hidden])')?.textContent"
AFTER_FIVE_SECONDS = "lastUpdate.time -= 5000"
RUNNING = f"{FIND}('.state.good').some(e => e.checkVisibility())"
# Whether the element is drawn through a filter, its own or an ancestor's.
GREYED = """(function greyed(e) {
    return !!e && (getComputedStyle(e).filter != 'none' || greyed(e.parentElement ?? e.getRootNode().host));
})"""
SERVER = """
import ast, sys, time, shardwin as sw
from shardwin.monitor.dashboard import page
page.REFRESH_SECONDS = 0.3
with sw.dashboard(port=0, quiet=True) as client:
    print(client.dashboard_link, flush=True)
    sample = ast.literal_eval(sys.stdin.readline())
    for number in range(1, 2000):
        client.log_event("shardwin", sample | {"seconds": number / 5, "batches": number})
        time.sleep(0.2)
"""


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(
            "needs chromium, or CHROMIUM set to it"
        )
    quicker = {
        "broadcast.EVERY_SECONDS": 0.1,
        "dashboard.page.REFRESH_SECONDS": 0.3,
        "dashboard.plugin.REFRESH_SECONDS": 0.6,
        "dashboard.history._LEAST_SECONDS": 0.05,
        "dashboard.history._LEAST_PAUSE_SECONDS": 0.4,
        "dashboard.tables._SILENT_SECONDS": 1,
    }
    with open_tab("about:blank") as tab, pytest.MonkeyPatch.context() as patch:
        for name, seconds in quicker.items():
            patch.setattr(f"shardwin.monitor.{name}", seconds)
        yield tab


@pytest.fixture
def tab(browser, request):
    """No script on the page may fail."""
    browser.resize(1280, 900)
    browser.events.clear()
    yield browser
    if folder := os.environ.get("SHARDWIN_SCREENSHOTS"):
        Path(folder, f"{request.node.name}.png").write_bytes(browser.screenshot())
    failures = [event for event in browser.events if event["method"] == "Runtime.exceptionThrown"]
    assert not failures


def visit(tab, link):
    tab.call("Page.navigate", url="about:blank")
    tab.value("0")
    tab.events.clear()  # Those of the page before, whose server has gone.
    tab.call("Page.navigate", url=link.replace("status", "shardwin"))
    wait_for(tab, "p", "Nothing has begun")


@contextmanager
def watching(tab):
    with sw.dashboard(port=0, quiet=True) as client:
        visit(tab, client.dashboard_link)
        yield client


def texts(tab, selector):
    return [" ".join(text.split()) for text in tab.value(f"{FIND}('{selector}').map(e => e.innerText)") or ()]


def boxes(tab, selector):
    """Each with how far its content sticks out."""
    box = "e => ({...e.getBoundingClientRect().toJSON(), cut: e.scrollWidth - e.clientWidth})"
    return tab.value(f"{FIND}('{selector}').map({box})")


def wait_for(tab, selector, pattern):
    deadline = time.monotonic() + 90
    while not (match := re.search(pattern, shown := "\n".join(texts(tab, selector)))):
        assert time.monotonic() < deadline, shown
        time.sleep(0.1)
    return match


def curves(tab, name):
    data = f"Bokeh.documents[0].get_model_by_name({f'curves of {name}'!r}).data"
    return tab.until(f"Object.fromEntries(Object.entries({data}).map(([key, column]) => [key, [...column]]))")


def spans(tab, name):
    data = curves(tab, name)
    return list(zip(data["time_before"], data["time"], strict=True))


def take(batches, count, seconds):
    for _ in islice(batches, count):
        time.sleep(seconds / count)


def test_training_and_validation_take_turns(tab, corpus):
    first, second = corpus.select(series=[0, 1, 2]), corpus.select(series=[3])
    other = "corpus.zarr, 25% from row 18,000, in order"
    with pytest.raises(FloatingPointError), watching(tab) as client:
        train = sw.WindowDataset(first, 16, 256, shuffle=sw.Shuffle(16), client=client, name="train")

        def validate():
            data = sw.WindowDataset(second, 16, 512, shuffle=False, client=client)
            take(data, len(data) + 1, 0.2)

        take(train, len(train) + 1, 0.3)
        validate()
        batches = iter(train)
        take(batches, 30, 0.2)
        wait_for(tab, ".head", r"train no batch taken for \d+ s epoch 1, batch 30 of 71")
        validate()
        take(batches, 40, 0.5)
        wait_for(tab, ".head", "batch 70 of 71")
        assert texts(tab, ".head b") == ["train", other]
        wait_for(
            tab,
            ".row",
            r"Shuffle\(per_visit=16\) has an estimated variety of [\d.]+ over 32 batches.* has read",
        )
        wait_for(tab, ".head", r"in order finished \d+ s ago")
        trained, validated = spans(tab, "train"), spans(tab, other)
        assert trained[0][1] < validated[0][1] < validated[-1][1] < trained[-1][1]
        for start, stop in validated:
            assert not [span for span in trained if span[0] < (start + stop) / 2 < span[1]]
        raise FloatingPointError("the loss is NaN")
    assert tab.until(BANNER).startswith("Ended by FloatingPointError: the loss is NaN. The last update was")
    assert texts(tab, ".state") == ["stopped", "finished"]
    batches.close()


def test_two_ranks_with_forty_classes_on_a_wide_and_a_narrow_page(tab, tmp_path):
    labels = np.zeros(40_000, np.int32)
    labels[100:490] = np.arange(390) // 10 + 1
    sets = (LabelSet(DEFAULT_LABELS, LABELS),)
    path = write_store(tmp_path / "s", [positions(0, 40_000, 8)], [labels], chunk_rows=1024, label_sets=sets)
    with watching(tab) as client:
        for rank in range(2):
            list(
                sw.WindowDataset(
                    sw.open(path), 16, 512, rank=rank, world_size=2, client=client, name=MARKUP[0]
                )
            )
        wait_for(tab, "h3", "classes of the 39,98. windows")
        assert texts(tab, ".head b") == [f"{MARKUP[0]}, rank {rank}" for rank in range(2)]
        assert texts(tab, ".label") == list(LABELS)
        assert texts(tab, ".legend span") == ["rank 0", "rank 1"]
        drawn = curves(tab, MARKUP[0])
        swatches = tab.value(f"{FIND}('.legend .bar div').map(e => e.getAttribute('style').slice(-7))")
        assert dict(zip(drawn["rank"], drawn["color"], strict=True)) == dict(enumerate(swatches))
        assert texts(tab, ".share") == ["99%"] + ["0.025%"] * 39
        for width, columns in ((1280, 4), (420, 1)):
            tab.resize(width, 900)
            tab.until(
                f"new Set({FIND}('.bk-Figure').map(e => e.getBoundingClientRect().x)).size == {columns}"
            )
            assert all(chart["width"] > 290 for chart in boxes(tab, ".bk-Figure"))
            shown = boxes(tab, ".label, .share, .verdict, .note, .bk-Figure")
            assert len(shown) == 40 + 40 + 2 + 1 + 4
            assert all(box["left"] >= 0 and box["right"] <= width and box["cut"] <= 1 for box in shown)
            assert not any(overlap(*pair) for pair in combinations(shown, 2))
        assert tab.value("window.ran") is None
        link = client.dashboard_link.removesuffix("status")
    assert tab.until(BANNER).startswith("Ended. ")
    urls = [e["params"]["request"]["url"] for e in tab.events if e["method"] == "Network.requestWillBeSent"]
    assert urls and all(url.startswith((link, "data:")) for url in urls), urls


def overlap(one, other):
    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
    down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
    return min(across, down) > 1


def read_until_told(path):
    """The reader of `watch_small_files`. Once parts are being written, file 150 waits for a file "go"."""
    folder = Path(path).parents[1]
    while path.endswith("150.npy") and (folder / "s/zarr.json").exists() and not (folder / "go").exists():
        time.sleep(0.02)
    if path.endswith("007.npy"):
        raise ValueError("a torn page")
    return np.load(path)


def watch_small_files(tab, client, folder):
    """All 300 files are one task, whose count and failure must show long before it ends."""
    (folder / "raw").mkdir(parents=True)
    for number in range(300):
        np.save(folder / f"raw/{number:03}.npy", np.full((5, 1), float(number)))
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(
            ingest, folder / "raw", folder / "s", reader=read_until_told, client=client, quiet=True
        )
        try:
            wait_for(tab, ".row", r"ingest .* 150 of 300 files, .* 1 failure \S+007.npy: .*a torn page")
        finally:
            (folder / "go").touch()
        assert isinstance(run.exception(), sw.ShardwinError)
    wait_for(tab, ".head", r"ingest finished .* 300 of 300 files, .* 1 failure")


def test_ingest_and_verify(tab, tmp_path, monkeypatch):
    (tmp_path / "raw").mkdir()
    for number in range(4):
        np.save(tmp_path / f"raw/{number}.npy", np.full((31_234, 1), float(number)))
    store, go = tmp_path / "s", threading.Event()

    def reader(path):
        if path.endswith("1.npy"):
            raise ValueError(MARKUP[0])
        if path.endswith("3.npy") and (store / "zarr.json").exists():
            go.wait(120)
        return np.load(path)

    with watching(tab) as client, ThreadPoolExecutor(1) as pool:
        watch_small_files(tab, client, tmp_path / "small")
        monkeypatch.setattr("shardwin.ingest.plan.catalog.ALONE_FROM_BYTES", 1)
        run = pool.submit(ingest, tmp_path / "raw", store, reader=reader, client=client, quiet=True)
        try:
            wait_for(
                tab,
                ".head",
                r"ingest .* 3 of 4 files, 750kB of 1MB, [\d.]+ MB/s, about \d+ s left, 1 failure",
            )
            wait_for(tab, ".failure", f"1.npy: .*{re.escape(MARKUP[0])}")
            assert max(curves(tab, "ingest")["mb_per_second"]) > 0
        finally:
            go.set()
        assert isinstance(run.exception(), sw.ShardwinError)
        next(store.glob("parts/*/features/c/0/0")).unlink()
        with pytest.raises(sw.ShardwinError):
            verify(store, client=client, quiet=True)
    # The block has ended at once, as the command's does, and the page still has the last figures.
    wait_for(tab, ".head", r"ingest finished 4 of 4 files, 1MB of 1MB")
    wait_for(tab, ".row", r"verify finished 3 of 3 files, .* 1 failure parts/\w+/features")
    assert tab.until(BANNER).startswith("Ended. ")
    assert set(tab.value(f"{FIND}('.failure, .state.bad').map({GREYED})")) == {False}
    assert set(tab.value(f"{FIND}('.bar, .bk-Figure').map({GREYED})")) == {True}
    assert tab.value("window.ran") is None


def test_a_process_that_stands_still_and_then_dies(tab):
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:
        try:
            visit(tab, server.stdout.readline().decode().strip())
            server.stdin.write(f"{dataset_sample()!r}\n".encode())
            server.stdin.flush()
            tab.until(RUNNING)
            server.send_signal(signal.SIGSTOP)
            tab.value(AFTER_FIVE_SECONDS)
            assert re.fullmatch(r"Disconnected: .* The last update was \d+ s ago.", tab.until(BANNER))
            assert tab.value(RUNNING) is False
            server.send_signal(signal.SIGCONT)
            tab.until(f"!{BANNER} && {RUNNING}")
            tab.resize(420, 300)
            tab.until("(scrollTo(0, 1e6), scrollY > 400)")
        finally:
            server.kill()
    tab.value(AFTER_FIVE_SECONDS)
    assert tab.until(BANNER).startswith("Disconnected")
    assert tab.value("scrollY > 400 && document.elementFromPoint(200, 60).id") == "banner"


def die_in_the_loop(corpus, address):
    """Run as a script without `sw.dashboard`, whose client has closed when the interpreter calls the hook."""
    try:
        with distributed.Client(address, set_as_default=False) as client:
            for _ in sw.WindowDataset(corpus, 16, 512, client=client, name="script"):
                raise MemoryError("no room for the logits")
    except MemoryError:
        sys.excepthook(*sys.exc_info())


@pytest.fixture(scope="class")
def shared(browser):
    with shared_cluster() as client, sw.dashboard(client, quiet=True):
        visit(browser, client.dashboard_link)
        yield client


@pytest.fixture
def client(shared):
    """The page is emptied for each test, which is quicker than loading it again."""

    def drop_all_names(dask_scheduler):
        history = dask_scheduler.plugins["shardwin"].history
        history.dropped += len(history.names)
        history.names.clear()

    shared.run_on_scheduler(drop_all_names)
    return shared


class TestOnASharedScheduler:
    def test_ticks_are_distinct_at_any_rate(self, client, tab):
        for name, rate in (("slow", 0.12), ("slower", 0.0004), ("fast", 3e6)):
            client.log_event("shardwin", dataset_sample(name=name, windows=rate, bytes_read=1000 * rate))
        axes = tab.until(f"{TICKS}.length == 24 && {TICKS}.every(labels => labels.length > 1) && {TICKS}")
        assert all(len(set(labels)) == len(labels) for labels in axes), axes
        assert {"0.05", "0.0002", "2,000,000"} <= {label for labels in axes for label in labels}
        wait_for(tab, ".state", r"no update for \d+ s")

    def test_small_files_count_as_they_are_done(self, client, tab, tmp_path):
        watch_small_files(tab, client, tmp_path)

    def test_an_ingest_in_which_every_file_fails(self, client, tab, tmp_path):
        for name in "abc":
            (tmp_path / f"{name}.npy").write_bytes(b"not an array")
        words = ["ingest", str(tmp_path), "-o", str(tmp_path / "s"), "--scheduler", client.scheduler.address]
        assert main(words) == 1
        wait_for(tab, ".row", r"survey .* 3 of 3 files, .* 3 failures \S+[abc].npy: ")
        assert main([*words, "--dashboard"]) == 1
        wait_for(tab, ".row", r"survey failed .* 3 failures IngestError")

    def test_a_run_of_one_rank_after_one_of_two(self, client, tab, corpus):
        for rank, ranks in ((0, 2), (1, 2), (0, 1)):
            data = sw.WindowDataset(
                corpus, 16, 4096, rank=rank, world_size=ranks, client=client, name="again"
            )
            windows = sum(len(y) for _, y in data)
        wait_for(tab, ".head b", "^again$")
        wait_for(tab, "h3", f"again: classes of the {windows:,} windows")

    def test_a_rank_that_dies_of_an_exception(self, client, tab, corpus):
        with pytest.raises(FloatingPointError), sw.dashboard(client, quiet=True):
            for _ in sw.WindowDataset(corpus, 16, 512, client=client, name="block"):
                raise FloatingPointError("the loss is NaN")
        fork = multiprocessing.get_context("fork")
        rank = fork.Process(target=die_in_the_loop, args=(corpus, client.scheduler.address), daemon=True)
        rank.start()
        rank.join(60)
        wait_for(tab, ".row", r"block failed .* FloatingPointError: the loss is NaN")
        wait_for(tab, ".row", r"script failed .* MemoryError: no room for the logits")

    def test_no_verdict_in_the_first_step_and_no_rate_above_the_steps(self, client, tab, corpus):
        data = sw.WindowDataset(corpus, 16, 2048, drop_last=True, client=client, name="steps")
        for _ in data:
            wait_for(tab, ".row", r"steps .* batch 1 of 11 No verdict yet")
            break
        data = sw.WindowDataset(corpus, 16, 7000, drop_last=True, client=client, name="steps")
        for _ in range(2):
            for _ in data:
                time.sleep(0.15)
        wait_for(tab, ".head", r"steps finished .* epoch 1")
        assert 0 < max(curves(tab, "steps")["windows_per_second"]) <= 7000 / 0.15

    def test_stores_of_one_name_in_two_folders(self, client, tab, tmp_path):
        for folder in ("tr", "va"):
            store = write_store(tmp_path / folder / "data.zarr", [positions(0, 50)])
            list(sw.WindowDataset(sw.open(store), 4, 64, client=client))
        wait_for(tab, ".head b", "tr/data.zarr, shuffled\nva/data.zarr, shuffled")
