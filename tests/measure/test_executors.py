"""A run ends, with a message and with no process left, whatever dies under it."""

import logging
import os
import signal
import subprocess
import sys
import time

import dask
import psutil
import pytest
from distributed import LocalCluster

from portamento import PortamentoError
from portamento.measure import executors
from portamento.measure.executors import executor

LOCAL = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
BUSY_POOL = """
import signal, time
from portamento.measure.executors import executor
signal.signal(signal.SIGINT, signal.default_int_handler)
with executor(2, None) as pool:
    for _ in pool(time.sleep, [0, 600, 601, 602]):
        print("started", flush=True)
"""


@pytest.fixture
def cluster():
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "3s"}),  # a worker looks this long for a lost scheduler
        LocalCluster(n_workers=1, threads_per_worker=1, processes=False, protocol="tcp", **LOCAL) as cluster,
    ):
        yield cluster


def test_a_cluster_that_has_lost_every_worker_is_not_waited_for(cluster, monkeypatch):
    monkeypatch.setattr(executors, "_NEXT_WORKER_SECONDS", 0)
    with pytest.raises(PortamentoError, match="every Dask worker"), executor(1, cluster.scheduler_address) as pool:
        for _ in pool(time.sleep, 999 * [0.05]):
            cluster.scale(0)


def test_a_scheduler_that_stops_gives_a_message_and_no_log(cluster, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("distributed"), "propagate", True)
    monkeypatch.setattr(executors, "_CONNECT_SECONDS", 3)
    with pytest.raises(PortamentoError, match="stopped answering"), executor(1, cluster.scheduler_address) as pool:
        for _ in pool(time.sleep, 999 * [0.05]):
            cluster.sync(cluster.scheduler.close)
    assert not [record for record in caplog.records if record.name == "distributed.client"]


def test_a_local_worker_that_dies_is_reported():
    with pytest.raises(PortamentoError, match="a worker failed"), executor(2, None) as pool:
        list(pool(os._exit, [1]))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kill", [signal.SIGKILL, signal.SIGINT])
def test_busy_local_workers_end_with_their_owner(kill):
    with subprocess.Popen(
        [sys.executable, "-c", BUSY_POOL], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as owner:
        assert owner.stdout.readline()
        processes = [psutil.Process(owner.pid), *psutil.Process(owner.pid).children()]
        owner.send_signal(kill)
        for _ in range(600):
            if not (left := list(filter(is_running, processes))):
                break
            time.sleep(0.1)
        for process in left:
            process.kill()
    assert len(processes) >= 3 and not left
