"""The memory budget, in multi-model mode. The server and a launcher take 40 to 150 of its 600 MiB."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from tests.support.files import OBEDIENT, obedient_model, script_model, write
from tests.support.server import Server, answer_of, error_of, is_alive, wait_until
from tests.zoo.onnx_models import save

BUDGET = 600


@pytest.fixture(scope="module")
def budgeted(multi_model):
    with multi_model("--memory-limit-mb", BUDGET) as server:
        yield server


@pytest.fixture
def server(budgeted, tmp_path):
    """With a small neighbour, which nothing may disturb."""
    answer_of(budgeted.load("neighbour", obedient_model(tmp_path / "neighbour")))
    pid = budgeted.pid("neighbour")
    yield budgeted
    assert budgeted.invoke("neighbour", "os.getpid()").text == str(pid)
    for name in budgeted.names():
        budgeted.unload(name)


def begin_load(server, name, url):
    return server.begin("POST", "/models", json.dumps({"model_name": name, "url": str(url)}))


def test_a_declared_need_is_refused_before_any_process_starts(server, tmp_path):
    answer_of(server.load("first", obedient_model(tmp_path / "first", "hold(300)")))
    before = server.footprint()
    marks = "open('ran', 'w')"
    message = error_of(server.load("second", obedient_model(tmp_path / "second", marks, "memory_mb = 300")), 507)
    assert re.search(r"second needs 300 MiB \(its memory_mb\), and [12]\d\d MiB of the 600 MiB budget is free", message)
    message = error_of(server.load("huge", obedient_model(tmp_path / "huge", marks, "memory_mb = 900")), 507)
    assert "could never fit" in message
    assert list(tmp_path.glob("*/ran")) == []
    assert server.footprint() == before
    answer_of(server.unload("first"))
    answer_of(server.load("second", tmp_path / "second"))


def test_what_a_model_really_uses_is_booked(server, tmp_path):
    folder = obedient_model(tmp_path / "modest", toml="memory_mb = 300")
    answer_of(server.load("first", folder))
    wait_until(lambda: server.load("second", folder).ok)


def test_a_small_script_that_becomes_large_is_stopped_and_remembered(server, tmp_path):
    folder = obedient_model(tmp_path / "hog", "print('began')\nhold(3000)")
    before = server.footprint()
    message = error_of(server.load("hog", folder), 507)
    assert re.search(r"hog needs at least \d+ MiB", message)
    assert server.footprint() == before
    assert "as measured last time" in error_of(server.load("hog", folder), 507)
    assert server.log.count("[hog] began") == 1


def test_loads_are_admitted_until_the_budget_is_full(server, tmp_path):
    folder = obedient_model(tmp_path / "model", "hold(100)")
    statuses = [server.load(f"m{number}", folder).status_code for number in range(6)]
    fitted = statuses.count(200)
    assert statuses == [200] * fitted + [507] * (6 - fitted)
    assert BUDGET - 150 < server.memory_mib() <= BUDGET
    assert [server.invoke(f"m{number}", "len(held)").text for number in range(fitted)] == ["100"] * fitted


def test_shared_pages_count_once(server, tmp_path):
    (tmp_path / "table").write_bytes(b"x" * 200 * 2**20)
    script = (
        f"table = open({str(tmp_path / 'table')!r})\nheld.append(mmap.mmap(table.fileno(), 0, prot=mmap.PROT_READ))"
    )
    for number in range(5):
        answer_of(server.load(f"m{number}", obedient_model(tmp_path / str(number), script + "\nheld[0][::4096]")))
    assert 300 < server.memory_mib() < BUDGET


def test_of_loads_that_overshoot_only_the_newest_that_matters_is_stopped(server, tmp_path):
    def gated(name, mib):
        steps = f"open('up', 'w')\nwait_for('../grow')\nhold({mib})\nwait_for('../finish')"
        load = begin_load(server, name, obedient_model(tmp_path / name, steps))
        wait_until((tmp_path / name / "up").exists)
        return load

    oldest, newer, tiny = gated("oldest", 310), gated("newer", 310), gated("tiny", 0)
    (tmp_path / "grow").touch()
    assert "newer needs at least" in error_of(newer.finish(), 507)
    (tmp_path / "finish").touch()
    assert [oldest.finish().status_code, tiny.finish().status_code] == [200, 200]


@pytest.mark.parametrize(("held_mib", "status"), [(0, 200), (300, 507)])
def test_a_load_under_way_is_waited_for_before_another_is_refused(server, tmp_path, held_mib, status):
    steps = f"open('up', 'w')\nwait_for('go')\nhold({held_mib})"
    first = begin_load(server, "first", obedient_model(tmp_path / "a", steps, "memory_mb = 300"))
    wait_until((tmp_path / "a/up").exists)
    second = begin_load(server, "second", obedient_model(tmp_path / "b", toml="memory_mb = 300"))
    (tmp_path / "a/go").touch()
    assert (first.finish().status_code, second.finish().status_code) == (200, status)


def test_loads_at_once_that_map_the_same_pages_stay_within_the_budget(server, tmp_path):
    """Pages that two processes share are private to neither, so each load looks small by itself."""
    loads = []
    for number in range(6):
        table = tmp_path / f"table{number // 2}"
        if not table.exists():
            table.write_bytes(b"x" * 200 * 2**20)
        maps = f"table = mmap.mmap(os.open('{table}', os.O_RDONLY), 0, prot=mmap.PROT_READ)"
        steps = f"{maps}\nopen('up', 'w')\nwait_for('../go')\ntable[::4096]"
        loads.append(begin_load(server, f"m{number}", obedient_model(tmp_path / str(number), steps)))
        wait_until((tmp_path / str(number) / "up").exists)
    (tmp_path / "go").touch()
    assert {each.finish().status_code for each in loads} == {200, 507}
    assert server.memory_mib() <= BUDGET


def test_calls_that_pass_the_budget_are_no_crash_loop(multi_model, tmp_path):
    with multi_model("--memory-limit-mb", 200) as server, server.loaded("m", obedient_model(tmp_path)):
        for _ in range(9):
            assert "was stopped for using" in error_of(server.invoke("m", "hold(150)\nwait_for('never')"), 507)
        assert server.invoke("m", "1").text == "1"


def test_slow_loads_do_not_hold_up_a_fast_one(multi_model, tmp_path):
    """Were each to keep its turn for a second, the fast one would reach its timeout in the queue."""
    slow = obedient_model(tmp_path / "slow", "wait_for('../go')")
    with multi_model() as server, server.loaded("first", obedient_model(tmp_path / "first")):
        loads = [begin_load(server, f"slow{number}", slow) for number in range(40)]
        answer_of(server.load("fast", obedient_model(tmp_path / "fast", toml="load_timeout_s = 6")))
        (tmp_path / "go").touch()
        assert all(each.finish().ok for each in loads)


GROWTH = {
    "in a call": "hold(3000)",
    "between calls": "threading.Timer(0.1, hold, [3000]).start()",
    "in a detached child": "os.system(f'setsid -f {sys.executable} -c \"import time; a = [bytearray(2**20) for _ in range(700)]; time.sleep(90)\"')",  # noqa: E501
}


@pytest.mark.parametrize("code", GROWTH.values(), ids=GROWTH)
def test_the_model_that_grew_is_recycled_and_not_the_largest(server, tmp_path, code):
    answer_of(server.load("large", obedient_model(tmp_path / "large", "hold(250)")))
    answer_of(server.load("leaky", obedient_model(tmp_path / "leaky")))
    large, leaky = server.pid("large"), server.pid("leaky")
    response = server.invoke("leaky", code)
    reason = wait_until(lambda: answer_of(server.describe("leaky"))["lastError"])
    assert re.search(
        r"stopped for using \d+ MiB of memory, \d+ MiB more than when it loaded.*budget of 600 MiB", reason
    )
    assert response.ok or error_of(response, 507) == reason
    wait_until(lambda: reason in server.log)
    assert server.invoke("leaky", "len(held)").text == "0"
    assert (server.pid("large"), is_alive(leaky)) == (large, False)
    assert server.memory_mib() < BUDGET - 100


def test_the_kernel_takes_a_model_before_the_server(server):
    def adjustment(pid):
        return int(Path(f"/proc/{pid}/oom_score_adj").read_text())

    (gunicorn,) = server.running("sagemaker_mm.front_end")
    assert adjustment(server.pid("neighbour")) == 1000
    assert adjustment(server.process.pid) == adjustment(gunicorn.pid) == adjustment("self")


def test_growth_in_shared_memory_is_blamed_on_its_owner(server, tmp_path):
    answer_of(server.load("mapper", obedient_model(tmp_path / "mapper")))
    assert server.invoke("neighbour", "hold(5)").ok
    fill = "held.append(mmap.mmap(-1, 2**30))\nfor _ in range(1024): held[0].write(bytes(2**20))\nwait_for('never')"
    assert re.search(r"mapper crashed.* [4-9]\d\d MiB more", error_of(server.invoke("mapper", fill), 507))


def test_address_space_that_is_never_filled_is_not_held_against_a_model(server, tmp_path):
    answer_of(server.load("first", obedient_model(tmp_path / "first", "hold(310)")))
    sparse = obedient_model(tmp_path / "sparse", "held.append(mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE))\nhold(310)")
    assert "is free" in error_of(server.load("sparse", sparse), 507)
    answer_of(server.unload("first"))
    answer_of(server.load("sparse", sparse))


def test_all_of_a_models_instances_must_fit(server, tmp_path):
    folder = obedient_model(tmp_path / "many", toml="instances = 4\nmemory_mb = 160")
    assert "640 MiB (its memory_mb, for 4 instances) and could never fit" in error_of(server.load("many", folder), 507)


def test_shared_weights_are_booked_at_load_and_their_preparation_gives_way(multi_model, tmp_path):
    def table(number, rows):
        graph = "lookup (int64[N] ids) => (float[N, 1024] y) { y = Gather(table, ids) }"
        return save(tmp_path / str(number), graph, {"table": np.full((rows * 256, 1024), number, np.float32)})

    with multi_model("--memory-limit-mb", 500) as server:
        answer_of(server.load("small", table(1, 40)))
        assert answer_of(server.describe("small"))["memoryBytes"] > 40 * 2**20
        answer_of(server.load("large", table(2, 140)))
        assert answer_of(server.invoke("large", [7]))["predictions"] == [[2] * 1024]


def importing(folder, package, mib):
    """A model whose launcher takes this much, over a moment, to import its package. Gives the server's variables."""
    source = f"import time\nheld = [(bytearray(b'x') * 2**20, time.sleep(0.003)) for _ in range({mib})]"
    script_model(folder / "store" / package, f"{OBEDIENT}\n    import {package}")
    return {"PYTHONPATH": write(folder / "packages", {f"{package}.py": source}), "SAGEMAKER_MM_MEMORY_LIMIT_MB": BUDGET}


def test_frameworks_that_fit_only_one_at_a_time_take_turns(tmp_path):
    names = ("cv2", "captum", "skops")
    variables = [importing(tmp_path, name, 300) for name in names][-1]
    with Server("--store", tmp_path / "store", env=variables) as server:
        calls = [server.begin("POST", f"/models/{name}/invoke", "6 * 7") for name in names]
        assert [each.finish().text for each in calls] == ["42"] * len(names)


def test_a_framework_that_does_not_fit_is_stopped_and_remembered(multi_model, tmp_path):
    with multi_model(**importing(tmp_path, "cv2", 3000)) as server:
        error_of(server.load("m", tmp_path / "store/cv2"), 507)
        wait_until(lambda: not server.launchers())
        assert "to start its framework" in error_of(server.load("n", tmp_path / "store/cv2"), 507)
        assert not server.launchers()
