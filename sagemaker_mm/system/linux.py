"""The Linux facilities that the standard library does not wrap."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import re
import resource
import select
import signal
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_RLIMIT_LOCKS = 10
_MADV_POPULATE_READ = 22
_MFD_CLOEXEC = 1
_PROT_READ_WRITE = 3

_libc = ctypes.CDLL(None, use_errno=True)
_prctl = _libc.prctl
_prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_malloc_trim = getattr(_libc, "malloc_trim", None)  # glibc only


def _set_process_option(option: int, value: int) -> None:
    if _prctl(option, value, 0, 0, 0) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def memory_file(name: str) -> int:
    """`os.memfd_create`, which conda-forge's Python lacks."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent exits."""
    _set_process_option(_PR_SET_CHILD_SUBREAPER, 1)


def name_process(name: bytes) -> None:
    """As `top` and `ps -o comm` show it."""
    buffer = ctypes.create_string_buffer(name)
    _set_process_option(_PR_SET_NAME, ctypes.addressof(buffer))


def die_with_parent(parent_pid: int) -> None:
    """Have the kernel kill this process when its parent ends, even by SIGKILL."""
    _set_process_option(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it ended before the signal was armed
        os._exit(1)


def kill_group_when_closed(pipe_fd: int) -> None:
    """Have the kernel kill this whole process group when the pipe's other end closes, as it does if its holder dies."""
    fcntl.fcntl(pipe_fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(pipe_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe_fd, fcntl.F_SETFL, os.O_ASYNC)
    # The parent-death signal can come first, and with this process gone the pipe would have nobody to tell.
    _set_process_option(_PR_SET_PDEATHSIG, 0)
    closed = select.poll()
    closed.register(pipe_fd)
    if closed.poll(0):
        os._exit(1)


def mark_descendants() -> None:
    """Write this pid into a limit that Linux no longer enforces, which descendants inherit however they detach."""
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(_RLIMIT_LOCKS, (os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def mark_on(pid: int) -> int | None:
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:
        return None


def children_of(pid: int) -> list[int]:
    """psutil would read every process on the machine for this."""
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{thread}/children", "rb") as file:
                found += map(int, file.read().split())
    return found


def family_of(pid: int) -> list[int]:
    family = [pid]
    for member in family:
        family += children_of(member)
    return family


def be_killed_first_for_memory() -> None:
    with contextlib.suppress(OSError):
        fd = os.open("/proc/self/oom_score_adj", os.O_WRONLY)
        os.write(fd, b"1000")
        os.close(fd)


def has_opened_a_gpu(pid: int) -> bool:
    """It or a descendant. NVML would be more direct, but reports the host's pids, which mean nothing in a container."""
    for member in family_of(pid):
        for fd in Path(f"/proc/{member}/fd").glob("*"):
            with contextlib.suppress(OSError):
                if re.fullmatch(r"/dev/nvidia[0-9]+|/dev/dxg", os.readlink(fd)):
                    return True
    return False


def mapped_spans(pattern: bytes, pid: int | str = "self") -> Iterator[tuple[int, int]]:
    """The start and end of each mapping whose line, from its permissions on, matches the pattern."""
    with open(f"/proc/{pid}/maps", "rb") as file:
        spans = re.finditer(rb"^(\w+)-(\w+) " + pattern, file.read(), re.MULTILINE)
    return ((int(span[1], 16), int(span[2], 16)) for span in spans)  # a list would leave its memory behind


def drop_file_pages(addresses: Collection[int]) -> None:
    """Unloads the mapped files that hold these addresses."""
    spans = mapped_spans(rb"r..p \w+ \S+ [1-9]") if addresses else ()
    _drop_unless_written({span for span in spans if any(span[0] <= each < span[1] for each in addresses)})


def drop_library_pages() -> None:
    """Most of what an import reads is never read again, and a forked child maps what it needs afresh anyway."""
    _drop_unless_written(set(mapped_spans(rb"r-.p \w+ \S+ [1-9]")))


def _drop_unless_written(spans: set[tuple[int, int]]) -> None:
    """The pages stay in the kernel's cache, and a read brings one back."""
    if spans:
        with open("/proc/self/smaps", "rb") as file:
            found = re.finditer(rb"(?ms)^(\w+)-(\w+) .*?^Anonymous: +(\d+).*?^Swap: +(\d+)", file.read())
        for start, end, anonymous, swapped in ([int(number, 16) for number in each.groups()] for each in found):
            if (start, end) in spans and not anonymous and not swapped:
                _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)


def fault_in_files(folder: str) -> None:
    """Bring in every page that this process has mapped from under the folder, so that it counts as used."""
    for start, end in mapped_spans(rb"r.* %b/" % re.escape(os.fsencode(folder))):
        if (
            _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_POPULATE_READ) != 0
            and ctypes.get_errno() == errno.EINVAL
        ):
            memoryview((ctypes.c_char * (end - start)).from_address(start))[
                :: resource.getpagesize()
            ].tobytes()  # before Linux 5.14


def allow_writes(pattern: bytes) -> None:
    """To the mappings that match, as in `mapped_spans`."""
    for start, end in mapped_spans(pattern):
        if _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _PROT_READ_WRITE) != 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def anonymous_and_mapped_bytes(pids: Iterable[int]) -> tuple[int, int]:
    """psutil takes several times as long over the same file."""
    anonymous = mapped = 0
    for pid in pids:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError), open(f"/proc/{pid}/statm", "rb", 0) as file:
            _, resident, shared, *_ = map(int, file.read(256).split())
            anonymous, mapped = anonymous + resident - shared, mapped + shared
    return anonymous * resource.getpagesize(), mapped * resource.getpagesize()


def return_freed_memory() -> None:
    if _malloc_trim is not None:
        _malloc_trim(0)


def raise_descriptor_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def stop_signals() -> list[signal.Signals]:
    """Under nohup, a hang-up is not one."""
    hang_up = [] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else [signal.SIGHUP]
    return [signal.SIGTERM, signal.SIGINT, *hang_up]


def describe_exit(code: int) -> str:
    """`code` is negative for a signal, as in `subprocess`."""
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"
