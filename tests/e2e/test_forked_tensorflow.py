"""A SavedModel's host is forked from a launcher that has prepared TensorFlow, and must not be able to tell."""

import re
from pathlib import Path

import psutil
import pytest

from tests.support.server import answer_of, runtime_of, wait_until
from tests.zoo import build, direct


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("forked")
    build(root, "forked_tensorflow_models")
    return root


def thread_names(pid):
    return [(task / "comm").read_text().strip() for task in Path(f"/proc/{pid}/task").iterdir()]


@pytest.mark.parametrize("threads", [1, 3])
def test_tables_pipelines_and_loops_run_on_the_threads_asked_for(server, models, configured, threads):
    expected = direct(models / "busy")
    with server.loaded("earlier", models / "dice"):
        spares = wait_until(
            lambda: [each.pid for each in server.by_role()["mm-spare"] if runtime_of(each) == "savedmodel"]
        )
        with server.loaded("m", configured(models / "busy", f"threads = {threads}")):
            assert answer_of(server.invoke("m", {"instances": expected["x"]})) == {"predictions": expected["y"]}
            assert (server.pid("m") in spares) == (threads == 1)
            assert psutil.Process(server.pid("m")).num_threads() > threads, thread_names(server.pid("m"))
    assert server.launchers()["savedmodel"].num_threads() == 1


@pytest.mark.parametrize("threads", [1, 2])
def test_each_host_draws_random_numbers_of_its_own(server, models, configured, threads):
    folder, rolls = configured(models / "dice", f"threads = {threads}"), []
    for _ in range(2):
        with server.loaded("m", folder):
            rolls += answer_of(server.invoke("m", {"instances": [0]}))["predictions"]
    assert rolls[0]["drawn"] != rolls[1]["drawn"]
    assert rolls[0]["shuffled"] != rolls[1]["shuffled"]


def test_a_host_does_not_copy_the_registry_of_kernels(server, zoo):
    """That alone is over 30 MiB."""
    with server.loaded("m", zoo / "savedmodel/linear"):
        usage = Path(f"/proc/{server.pid('m')}/smaps_rollup").read_text()
    assert int(re.search(r"Private_Dirty: +(\d+)", usage)[1]) < 25 * 1024


def test_a_launcher_keeps_few_pages_of_its_libraries(server, zoo):
    """Importing TensorFlow maps hundreds of MiB."""
    with server.loaded("m", zoo / "savedmodel/linear"):
        assert server.launchers()["savedmodel"].memory_info().shared < 100 * 2**20
