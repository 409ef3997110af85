"""Models that die, hang or misbehave, and what their callers are told."""

import json
import os
import resource
import signal
import tarfile

import psutil
import pytest

from tests.support.files import obedient_model, write
from tests.support.server import answer_of, error_of, is_alive, wait_until
from tests.zoo import ROWS, linear

BLOCK = "open('up', 'w')\nwait_for('go')"


def call(server, code, name="m"):
    return server.begin("POST", f"/models/{name}/invoke", code)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('farewell')\nos._exit(7)", "exited with code 7. Its last output: farewell"),
        ("import ctypes\nctypes.string_at(0)", "was killed by SIGSEGV"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "was killed by SIGKILL"),
    ],
)
def test_a_death_has_its_cause_and_the_next_call_succeeds(server, tmp_path, code, cause):
    with server.loaded("dying", obedient_model(tmp_path)):
        assert cause in error_of(server.invoke("dying", "open('runs', 'a').write('x')\n" + code), 500)
        assert server.invoke("dying", "1 + 1").text == "2"
        assert cause in answer_of(server.describe("dying"))["lastError"]
        assert (tmp_path / "runs").read_text() == "x"
        if "SIGSEGV" in cause:
            assert f'[dying]   File "{tmp_path}/code/inference.py", line' in server.log


def test_crashes_with_good_calls_between_them_are_no_crash_loop(server, tmp_path):
    with server.loaded("m", obedient_model(tmp_path)):
        for _ in range(10):
            assert error_of(server.invoke("m", "os._exit(1)"), 500)
            assert server.invoke("m", "1").ok


def test_a_frozen_launcher_and_a_front_end_killed_again_and_again_are_replaced(multi_model, tmp_path):
    with multi_model() as server, server.loaded("first", obedient_model(tmp_path)):
        launcher = server.launchers()["python"]
        launcher.suspend()
        wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED)
        for _ in range(6):
            (master,) = wait_until(lambda: server.running("sagemaker_mm.front_end"))
            master.kill()
            wait_until(lambda: not is_alive(master.pid))  # noqa: B023
        wait_until(lambda: "Restarting it" in server.log and server.running("sagemaker_mm.front_end"))
        assert server.begin("POST", "/models", json.dumps({"model_name": "second", "url": str(tmp_path)})).finish().ok


def test_a_launcher_that_is_frozen_just_after_it_has_grown_is_replaced(multi_model, tmp_path):
    with multi_model() as server, server.loaded("first", obedient_model(tmp_path)):
        launcher = server.launchers()["python"]
        launcher.suspend()
        wait_until(lambda: launcher.status() == psutil.STATUS_STOPPED)
        assert server.load("second", tmp_path).ok


def test_calls_that_race_with_a_death_succeed(server, zoo):
    with server.loaded("m", zoo / "onnx/linear"):
        for _ in range(5):
            os.kill(int(server.pid("m")), signal.SIGKILL)
            assert answer_of(server.invoke("m", ROWS)) == {"predictions": linear(ROWS)}


def test_a_stuck_call_shows_its_stack_and_costs_later_calls_nothing(server, tmp_path):
    with server.loaded("stuck", obedient_model(tmp_path, toml="invoke_timeout_s = 4")):
        assert error_of(server.invoke("stuck", "wait_for('never')"), 504)
        assert server.invoke("stuck", "1 + 1").text == "2"
        assert any("[stuck]" in line and "in wait_for" in line for line in server.log.splitlines())


def test_abandoned_calls_never_run(server, tmp_path):
    with server.loaded("m", obedient_model(tmp_path)):
        running = call(server, BLOCK)
        wait_until((tmp_path / "up").exists)
        call(server, "held.append('abandoned')").hang_up()
        kept = call(server, "held")
        (tmp_path / "go").touch()
        assert (running.finish().ok, kept.finish().text) == (True, "[]")


def test_expired_calls_never_run(server, tmp_path):
    with server.loaded("m", obedient_model(tmp_path, toml="invoke_timeout_s = 0.5")):
        with server.paused("m"):
            assert error_of(server.invoke("m", "open('ran', 'w')"), 504)
        wait_until(lambda: server.invoke("m", "1").ok)
        assert not (tmp_path / "ran").exists()


def test_a_queue_is_bounded_in_bytes(multi_model, tmp_path):
    large = "1".ljust(100_000)
    with multi_model("--queue-bytes", 250_000) as server, server.loaded("m", obedient_model(tmp_path)):
        with server.paused("m"):
            accepted = [call(server, large) for _ in range(2)]
            assert "SAGEMAKER_MM_QUEUE_BYTES" in error_of(server.invoke("m", large), 503)
        assert [each.finish().text for each in accepted] == ["1", "1"]
        assert server.invoke("m", large.ljust(600_000)).text == "1"


CHILDREN = """
signal.signal(signal.SIGTERM, signal.SIG_IGN)
held += [subprocess.Popen(['sleep', '600'], start_new_session=detach).pid for detach in (False, True)]
"""


def test_children_end_with_their_model_however_they_detach(server, tmp_path):
    with server.loaded("m", obedient_model(tmp_path, CHILDREN)):
        first = json.loads(server.invoke("m", "held").text)
        server.kill("m")
        second = json.loads(server.invoke("m", "held").text)
        assert list(map(is_alive, first + second)) == [False, False, True, True]
    assert list(map(is_alive, second)) == [False, False]


def test_a_models_children_end_with_a_killed_server(multi_model, tmp_path):
    with multi_model() as server:
        answer_of(server.load("m", obedient_model(tmp_path, "held.append(subprocess.Popen(['sleep', '600']).pid)")))
        child = int(server.invoke("m", "held[0]").text)
        server.process.kill()
        wait_until(lambda: not is_alive(child))


def test_a_flood_of_output_is_cut_short_and_forges_nothing(multi_model, tmp_path):
    with multi_model() as server, server.loaded("m", obedient_model(tmp_path)):
        assert server.invoke("m", "print('a\\x1b[2J\\rb')").ok
        assert server.invoke("m", "sys.stdout.write('flood\\n' * 5_000_000)").text == "30000000"
        wait_until(lambda: "of its output" in server.log)
        assert "[m] a\\x1b[2J\\rb (request" in server.log
        assert server.log.count("flood") < 100_000


def test_a_disk_that_takes_no_more_is_named_and_passes(multi_model, zoo, tmp_path):
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as tar:
        tar.add(zoo / "onnx/linear/model.onnx", "model.onnx")
        tar.add(write(tmp_path, {"padding": bytes(2**20)}) / "padding", "padding")
    with multi_model() as server:
        manager, before = psutil.Process(server.process.pid), server.footprint()
        manager.rlimit(psutil.RLIMIT_FSIZE, (2**19, resource.RLIM_INFINITY))
        assert "the disk is full" in error_of(server.load("m", tmp_path / "model.tar.gz"), 500)
        assert server.footprint() == before
        manager.rlimit(psutil.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        answer_of(server.load("m", tmp_path / "model.tar.gz"))


def test_warm_up_runs_before_the_load_answers(server, zoo, configured, tmp_path):
    toml = "[warmup]\nfile = 'sample.txt'\ncount = 2"
    with server.loaded("m", write(obedient_model(tmp_path / "good", toml=toml), {"sample.txt": "held.append(1)"})):
        assert server.invoke("m", "held").text == "[1, 1]"
    failing = write(obedient_model(tmp_path / "bad", toml=toml), {"sample.txt": "1 / 0"})
    assert "failed its [warmup] call: transform_fn raised: ZeroDivisionError" in error_of(
        server.load("m", failing), 500
    )
    with server.loaded("m", configured(zoo / "onnx/pair", "[warmup]")):
        assert server.describe("m").ok
    assert "not a file inside" in error_of(server.load("m", configured(zoo / "onnx/pair", toml)), 500)


def test_a_slow_models_next_instance_is_loaded_before_the_stuck_one_ends(server, tmp_path):
    at_load = "others = os.listdir('pids')\nbeside = [pid for pid in others if os.path.exists(f'/proc/{pid}')]"
    at_load += "\nopen(f'pids/{os.getpid()}', 'w')\ntime.sleep(1.1)"
    (tmp_path / "pids").mkdir()
    with server.loaded("m", obedient_model(tmp_path, at_load, "invoke_timeout_s = 2")):
        stuck = server.pid("m")
        error_of(server.invoke("m", "wait_for('never')"), 504)
        wait_until(lambda: [each["pid"] for each in server.instances("m")] not in ([], [stuck]))
        assert server.invoke("m", "beside").text == str([str(stuck)])
