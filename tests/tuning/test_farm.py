"""A real tracker and real servers, all on 127.0.0.1."""

import contextlib
import socket
import time

import psutil
import pytest
from tvm import rpc
from tvm.rpc.tracker import Tracker

import tvm_ext
from tests.tuning.networks import dense
from tvm_ext.tuning.devices import Farm

HOST, KEY = "127.0.0.1", "board"
PORTS = {"port": 21000, "port_end": 22000}


@pytest.fixture(scope="module")
def tracker():
    tracker = Tracker(HOST, silent=True, **PORTS)
    yield tracker
    tracker.terminate()


def boards(tracker):
    return len(rpc.connect_tracker(HOST, tracker.port).summary()["server_info"])


@contextlib.contextmanager
def servers(tracker, count):
    address = (HOST, tracker.port)
    started = []
    try:
        for _ in range(count):
            started.append(rpc.Server(HOST, key=KEY, tracker_addr=address, silent=True, **PORTS))
        while boards(tracker) < count:
            time.sleep(0.1)
        yield started
    finally:
        for server in started:
            server.terminate()


def is_serving(server):
    return bool(psutil.Process(server.proc._proc.pid).children())


def test_tuning_outlives_one_of_two_boards(tracker, tmp_path, few_schedules):
    file, lines_at_death = tmp_path / "records.jsonl", []
    few_schedules(12)
    with servers(tracker, 2) as started:

        def kill_a_board_at_work(_, text):
            busy = [server for server in started if server.proc and is_serving(server)]
            if "trials," in text and busy and not lines_at_death:
                busy[0].terminate()
                lines_at_death.append(len(file.read_text().splitlines()))

        summary = tvm_ext.tune(
            dense(), records=file, seconds=100, rpc=f"{HOST}:{tracker.port}", key=KEY,
            progress=kill_a_board_at_work,
        )  # fmt: skip

        assert boards(tracker) == 1
        with pytest.raises(tvm_ext.Error, match=r'no board with the key "pi" \(its keys: board\)'):
            Farm(HOST, tracker.port, "pi").connect()
    assert summary.trials >= 11 and summary.failed_trials <= 1
    assert len(file.read_text().splitlines()) > lines_at_death[0] + 4
    assert summary.tuned_seconds <= summary.untuned_seconds


def test_a_tracker_without_boards_is_an_error(tracker, tmp_path):
    file = tmp_path / "records.jsonl"
    with pytest.raises(tvm_ext.Error, match='no board with the key "pi"'):
        tvm_ext.tune(dense(), records=file, rpc=f"{HOST}:{tracker.port}", key="pi")
    assert not file.exists()


def test_a_closed_port_is_an_error():
    with socket.socket() as held:
        held.bind((HOST, 0))  # ours, and not listening
        with pytest.raises(tvm_ext.Error, match=r"cannot reach the RPC tracker at 127\.0\.0\.1"):
            Farm(HOST, held.getsockname()[1], KEY).connect()


def test_addresses():
    assert Farm.parse(None, None) is None
    assert Farm.parse(" farm.lan:9190 ", "pi") == Farm("farm.lan", 9190, "pi")
    assert Farm.parse("[::1]:9190", "pi") == Farm("::1", 9190, "pi")
    for address in ("farm.lan", ":9190", "farm:0", "farm:70000", "tcp://farm:9190"):
        with pytest.raises(tvm_ext.Error, match="HOST:PORT"):
            Farm.parse(address, "pi")
    for half in (("farm:9190", None), (None, "pi")):
        with pytest.raises(tvm_ext.Error, match="needs both"):
            Farm.parse(*half)
