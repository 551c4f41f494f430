import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import envfleet
from envfleet.system.loop_thread import LoopThread
from rig import PROBE
from support import until


def test_many_threads_share_one_blocking_client(probes, tmp_path):
    def play(start):
        with fleet.rollout({"start": start}) as rollout:
            rollout.write("note", str(start))
            rollout.download("note", tmp_path / str(start))
            return rollout.call("add", {"n": 1}).text, rollout.reward("", start + 1), rollout.logs

    with envfleet.sync.connect(probes.url, token=probes.token()) as fleet, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(play, range(24))) == [(f"{n + 1}", {"match": 1}, [f"total {n + 1}"]) for n in range(24)]
        with fleet.rollout() as rollout, pytest.raises(envfleet.RolloutLost):
            rollout.call("die")
    assert (tmp_path / "23").read_text() == "23"
    with pytest.raises(envfleet.SpecError, match="closed"):
        fleet.status()


def test_ctrl_c_waits_for_the_interrupted_work_to_clean_up():
    cleaned = []

    async def work():
        try:
            await asyncio.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.05)
            cleaned.append(True)

    loop, before = LoopThread(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            loop.block(work())
        assert cleaned
    finally:
        signal.signal(signal.SIGINT, before)
        loop.stop()


def test_stopping_the_loop_wakes_a_thread_that_waits_on_it():
    loop, started = LoopThread(), threading.Event()

    async def endless():
        started.set()
        await asyncio.Event().wait()

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(loop.block, endless())
        started.wait()
        loop.stop()
        with pytest.raises(envfleet.SpecError, match="closed"):
            waiting.result()


def test_a_fleet_that_is_never_closed_ends_with_its_program(tmp_path, scratch_home):
    (tmp_path / "fleet.yaml").write_text(f"name: forgotten\nenv: {PROBE}\n")
    script = (
        "import envfleet; f = envfleet.sync.launch('fleet.yaml'); f.rollout(); print(f.status()['nodes'][0]['pid'])"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    until(lambda: not psutil.pid_exists(int(done.stdout)))
    assert not list(scratch_home.rglob("envfleet-work"))
