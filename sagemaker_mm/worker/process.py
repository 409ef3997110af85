"""A model process from start to exit: report in, take an assignment, load it, serve."""

import contextlib
import faulthandler
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from sagemaker_mm.errors import PortTaken, ServingError, explain
from sagemaker_mm.frameworks import FRAMEWORKS, OWN_CODE
from sagemaker_mm.specs.model import CodeKind, StoreEntry
from sagemaker_mm.system import linux
from sagemaker_mm.system.logs import configure_logging
from sagemaker_mm.weights.entries import Entry
from sagemaker_mm.wire.activity import Activity, open_board
from sagemaker_mm.wire.framing import FrameReader, frame, receive_one
from sagemaker_mm.wire.messages import (
    SHOW_STACK_SIGNAL,
    Assignment,
    Call,
    Cancel,
    Drain,
    Failure,
    PortLost,
    Serving,
    Share,
    Started,
)
from sagemaker_mm.wire.tfs_routes import Target
from sagemaker_mm.worker.backends import Backend, load_backend
from sagemaker_mm.worker.call_loop import CallLoop, Tenant
from sagemaker_mm.worker.gpu_context import is_using_the_gpu
from sagemaker_mm.worker.jobs import Handler
from sagemaker_mm.worker.marked_output import mark_standard_streams
from sagemaker_mm.worker.own_copies import loading_from, unchanged
from sagemaker_mm.worker.port_pair import Listeners
from sagemaker_mm.worker.user_code import WithOwnCode, import_adapter
from sagemaker_mm.worker.user_code.importing import heavy_modules, move_in
from sagemaker_mm.worker.warm_up import warm_up

_TINY_BYTES = 256 * 1024


def prepare_process() -> None:
    """What every model process needs. A launcher does it once, so that its children share the result."""
    mark_standard_streams()
    faulthandler.enable()
    faulthandler.register(SHOW_STACK_SIGNAL)
    configure_logging(relayed=True)
    for kind in (Assignment | Share, Call | Cancel, Drain):
        FrameReader(kind)  # msgspec keeps what it learns of a type


def run_model_process(control: socket.socket, manager_pid: int) -> NoReturn:
    """Never returns, and skips interpreter shutdown: frameworks can take seconds over it."""
    code = 1
    try:
        linux.die_with_parent(manager_pid)
        linux.be_killed_first_for_memory()
        linux.name_process(b"mm-spare")
        control.set_inheritable(False)
        control.sendall(frame(Started(os.getpid())))
        _, fds, _, _ = socket.recv_fds(control, 1, 4)
        assignment = receive_one(control, Assignment | Share)
        linux.name_process(b"mm-model")
        for fd in fds:
            os.set_inheritable(fd, False)
        board_fd, lifeline_fd, *port_fds = fds
        if isinstance(assignment, Assignment) and (assignment.spec.code or assignment.binary):
            linux.kill_group_when_closed(lifeline_fd)
            linux.mark_descendants()
        board = open_board(board_fd)
        os.close(board_fd)
        listeners = Listeners(*(socket.socket(fileno=fd) for fd in port_fds)) if port_fds else None
        if isinstance(assignment, Share):
            from sagemaker_mm.worker.shared_loop import SharedLoop  # which most servers never need

            SharedLoop(control, assignment, listeners, board, load_handler).serve()
        else:
            _serve(control, assignment, listeners, Activity(board, assignment.activity_slot))
        code = 0
    except (EOFError, ConnectionError):
        pass  # the manager gave up on this load
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _serve(control: socket.socket, assignment: Assignment, listeners: Listeners | None, activity: Activity) -> None:
    is_code = assignment.spec.framework == OWN_CODE.name
    preloaded = len(sys.modules)
    try:
        loop, backend = load_assignment(control, assignment, listeners, activity)
    except PortTaken as taken:
        control.sendall(frame(PortLost(str(taken))))
        return
    except Exception as error:
        if error.__cause__ or not isinstance(error, ServingError):
            traceback.print_exception(error.__cause__ or error)
        control.sendall(frame(Failure.of(explain(error, f"Model {assignment.name} failed to load"))))
        return
    may_import = is_code or FRAMEWORKS[assignment.spec.framework].imports_as_it_loads
    imported = heavy_modules(preloaded) if may_import else []
    device = "cpu" if is_code and not (assignment.has_gpu and is_using_the_gpu()) else backend.device
    control.sendall(
        frame(Serving(device, _summarise(backend) if assignment.single_model and not is_code else [], imported))
    )
    loop.run()
    if backend.ports:
        backend.ports.drain()
    backend.close()


def _is_tiny(assignment: Assignment) -> bool:
    """Trimming the heap after such a load copies more pages than it frees."""
    return FRAMEWORKS[assignment.spec.framework].loads_cleanly and assignment.spec.size_bytes <= _TINY_BYTES


@contextlib.contextmanager
def _safe_from_overwrites(assignment: Assignment, entry: StoreEntry) -> Iterator[None]:
    """Even to look for files that it holds would slow a tiny model's load."""
    spec = assignment.spec
    if _is_tiny(assignment) and not spec.code:
        files = [file for each in spec.servables for file in each.versions.values()]
        check = unchanged(files)  # a file that is half written may look self-contained
        if all(FRAMEWORKS[spec.framework].is_self_contained(Path(file)) for file in files):
            yield
            check()
            return
    with loading_from(entry, bool(spec.code)):
        yield


def load_assignment(
    control: socket.socket, assignment: Assignment, listeners: Listeners | None, activity: Activity
) -> tuple[CallLoop, Backend]:
    handler, backend = load_handler(assignment, listeners, activity)
    if assignment.spec.code or not _is_tiny(assignment):
        if assignment.weight_cache and Entry.any_held:
            linux.fault_in_files(os.path.realpath(f"{assignment.weight_cache.folder}/weights"))
        linux.return_freed_memory()  # before the manager measures it, and the loop notes what its calls start from
    loop = CallLoop(control, assignment.address, backend.ports, backend.release_memory)
    loop.tenants[assignment.tenant] = Tenant(handler, assignment, activity)
    return loop, backend


def load_handler(assignment: Assignment, listeners: Listeners | None, activity: Activity) -> tuple[Handler, Backend]:
    entry = assignment.spec.store_entry
    with _safe_from_overwrites(assignment, entry) if entry else contextlib.nullcontext():
        handler, backend = _load(assignment, listeners, activity)
        warm_up(handler, backend.model)
    return handler, backend


def _load(assignment: Assignment, listeners: Listeners | None, activity: Activity) -> tuple[Handler, Backend]:
    code = assignment.spec.code
    if code is None:
        backend = load_backend(assignment, listeners, activity)
        backend.pipeline.prepare()
        return backend.pipeline, backend
    move_in(code, assignment)
    if code.kind is CodeKind.TRITON:  # it is given tensors, like any framework
        backend = load_backend(assignment, listeners, activity)
        return backend.pipeline, backend
    load_adapter = import_adapter(code.kind)
    if code.kind is CodeKind.TENSORFLOW:  # the script decides when its model loads
        adapter, backend = load_adapter(assignment, listeners, activity)
    else:
        adapter, backend = load_adapter(code, assignment), load_backend(assignment, listeners, activity)
    return WithOwnCode(code, adapter, backend.pipeline), backend


def _summarise(backend: Backend) -> list[str]:
    runtime = backend.model.servables.find(Target()).runtime
    lines = []
    for name, signature in runtime.signatures.items():
        prefix = f"{name}: " if len(runtime.signatures) > 1 else ""
        lines += [f"Input\t{prefix}{spec}{', optional' * spec.optional}" for spec in signature.inputs.values()]
        lines += [f"Output\t{prefix}{output}" for output in signature.outputs]
    return lines
