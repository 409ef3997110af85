"""A fork server: imports one framework, then forks a model process for each request from the manager."""

import contextlib
import gc
import importlib
import logging
import os
import pkgutil
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import NoReturn

from sagemaker_mm.artifacts.scripts import package_of
from sagemaker_mm.errors import explain
from sagemaker_mm.frameworks import FRAMEWORKS
from sagemaker_mm.frameworks.declaration import Sample
from sagemaker_mm.frameworks.runtime import FrameworkModule, import_framework
from sagemaker_mm.payloads.images import preload_decoders
from sagemaker_mm.payloads.plain_rows import prepare_the_usual_decoder
from sagemaker_mm.protocols import FOR_BARE_PAYLOADS, PROTOCOLS
from sagemaker_mm.system.linux import (
    die_with_parent,
    drop_library_pages,
    mark_descendants,
    name_process,
    return_freed_memory,
)
from sagemaker_mm.wire.framing import frame, receive_one
from sagemaker_mm.wire.messages import INHERITED_SOCKET_FD, Failure, Fork, Preload, Started
from sagemaker_mm.worker.gpu_context import has_started_cuda, keep_cuda_unstarted, let_cuda_start
from sagemaker_mm.worker.heap_holes import fill_heap_holes
from sagemaker_mm.worker.library_pages import dropping_library_pages
from sagemaker_mm.worker.pipeline import import_reader
from sagemaker_mm.worker.process import prepare_process, run_model_process
from sagemaker_mm.worker.rehearsal import Rehearsal, rehearse_in_launcher
from sagemaker_mm.worker.user_code import import_adapter

_HAS_A_GPU = bool(os.environ.get("CUDA_VISIBLE_DEVICES"))


def main(kind: str, in_binary: bool, samples: Path, manager_pid: int) -> None:
    die_with_parent(manager_pid)
    name_process(b"mm-launcher")
    mark_descendants()  # or a fork that has yet to report in would count as the server's own memory
    prepare_process()
    if _HAS_A_GPU:
        keep_cuda_unstarted()
    requests = socket.socket(fileno=INHERITED_SOCKET_FD)
    try:
        with dropping_library_pages():
            runtime = import_framework(FRAMEWORKS[kind], in_binary)
            runtime.before_forking()
        for code_kind in FRAMEWORKS[kind].runs_code:
            import_adapter(code_kind)
        for answers in ("", *FRAMEWORKS[kind].usual_answers):
            for protocol in PROTOCOLS.values():
                if protocol is FOR_BARE_PAYLOADS or answers in protocol.usual_with:
                    import_reader(protocol.name, answers)
        preload_decoders()
        prepare_the_usual_decoder()
        rehearsals = _rehearse([None if in_binary else FRAMEWORKS[kind].sample], samples / "own")
    except Exception as error:
        requests.sendall(frame(Failure.of(explain(error, f"Cannot start the {kind} runtime"))))
        raise SystemExit(1) from error
    _report_ready(requests)
    awaits_a_framework = FRAMEWORKS[kind].rehearses_scripts
    while True:
        message, fds, _, _ = socket.recv_fds(requests, 1, 2)
        if not message:
            return
        if fds:
            settle = partial(_settle, runtime, rehearsals if message == Fork.SPARE else [])
            _fork_for_the_manager(requests, fds, settle, manager_pid)
        else:
            with dropping_library_pages():
                _preload(request := receive_one(requests, Preload))
            if awaits_a_framework and (scripts := _script_samples(request.modules)):
                rehearsals = _rehearse(scripts, samples / "scripts") or rehearsals
                awaits_a_framework = False  # later ones are only what the first dragged in
            _report_ready(requests)
        for fd in fds:
            os.close(fd)


def _script_samples(modules: list[str]) -> list[Sample | None]:
    packages = set(map(package_of, modules)).intersection(sys.modules)
    return [each.script_sample for each in FRAMEWORKS.values() if each.package in packages]


def _rehearse(samples: Iterable[Sample | None], folder: Path) -> list[Rehearsal]:
    done = (rehearse_in_launcher(each, folder / str(number)) for number, each in enumerate(samples) if each)
    return list(filter(None, done))


def _report_ready(requests: socket.socket) -> None:
    for argument in ("", Path()):  # the first record with a lone argument of a type walks every subclass of Mapping
        logging.LogRecord("", logging.INFO, __file__, 0, "%s", (argument,), None)
    is_spoilt = _HAS_A_GPU and has_started_cuda()
    drop_library_pages()
    gc.collect()
    gc.freeze()  # a collection in a child would otherwise write to, and so copy, every shared object
    report = frame(Started(os.getpid(), [name for name in list(sys.modules) if "." not in name], is_spoilt))
    return_freed_memory()
    fill_heap_holes()
    requests.sendall(report)


def _preload(request: Preload) -> None:
    """A name may be no module at all. If an import fails, the model's own attempt will say why."""
    for name in request.modules:
        if name not in sys.modules and not name.endswith("__main__"):
            with contextlib.suppress(Exception, SystemExit):
                importlib.import_module(name)
    if request.example and request.example.lesson:
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(request.example.lesson.teacher)(request.example)


def _fork_for_the_manager(
    requests: socket.socket, fds: list[int], settle: Callable[[], None], manager_pid: int
) -> None:
    """Fork twice: the orphaned grandchild is adopted by the manager, which then sees how it ends."""
    control_fd, output_fd = fds
    if go_between := _fork_or_report(control_fd):
        os.waitpid(go_between, 0)
    elif go_between == 0:
        try:
            parent = os.getpid()
            if _fork_or_report(control_fd) == 0:
                requests.close()
                _become_a_model_process(control_fd, output_fd, parent, settle, manager_pid)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def _fork_or_report(control_fd: int) -> int | None:
    try:
        return os.fork()
    except OSError as error:
        os.write(control_fd, frame(Failure.of(explain(error, "Cannot start a process for the model"))))
        return None


def _settle(runtime: FrameworkModule, rehearsals: list[Rehearsal]) -> None:
    runtime.after_forking()
    for rehearsal in rehearsals:
        with contextlib.suppress(Exception):  # a cleaner of temporary files may have taken the sample
            rehearsal.run(checked=False)
    if _HAS_A_GPU:
        let_cuda_start()


def _become_a_model_process(
    control_fd: int, output_fd: int, parent: int, settle: Callable[[], None], manager_pid: int
) -> NoReturn:
    os.setsid()
    os.dup2(output_fd, 1)
    os.dup2(output_fd, 2)
    os.close(output_fd)
    settle()
    while os.getppid() == parent:
        time.sleep(0.0001)
    run_model_process(socket.socket(fileno=control_fd), manager_pid)
