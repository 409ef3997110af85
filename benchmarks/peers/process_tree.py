"""A command and its descendants: what they use, and how they are stopped."""

import contextlib
import subprocess
import time

import psutil


class ProcessTree:
    def __init__(self, command, environment, folder, log):
        with log.open("ab") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._root = psutil.Popen(list(map(str, command)), env=environment, cwd=folder, **streams)

    def has_exited(self):
        return self._root.poll() is not None

    def members(self):
        return [] if self.has_exited() else [self._root, *self._root.children(recursive=True)]

    def pss_mib(self):
        return self._total(lambda process: process.memory_full_info().pss) / 2**20

    def busy_fraction(self, seconds):
        """Of one core, over the coming seconds. Processes that start meanwhile count too."""
        before, began = _cpu_ns(self.members()), time.monotonic()
        time.sleep(seconds)
        elapsed = time.monotonic() - began
        return sum(ns - before.get(pid, 0) for pid, ns in _cpu_ns(self.members()).items()) / 1e9 / elapsed

    def settle(self, patience_s=2):
        """Waits out work that outlasts its request, such as an unload, so that it falls in nobody else's turn."""
        deadline = time.monotonic() + patience_s
        while self.busy_fraction(0.03) > 0.1 and time.monotonic() < deadline:
            pass

    def stop(self, root_stops_the_rest):
        members = self.members()
        _signal(members[:1] if root_stops_the_rest else members, psutil.Process.terminate)
        with contextlib.suppress(subprocess.TimeoutExpired, psutil.TimeoutExpired):
            self._root.wait(30)
        _, stragglers = psutil.wait_procs(members, timeout=1)  # some remove shared memory after their parent's exit
        _signal(stragglers, psutil.Process.kill)
        psutil.wait_procs(stragglers, timeout=1)

    def _total(self, read):
        total = 0
        for process in self.members():
            with contextlib.suppress(psutil.NoSuchProcess):
                total += read(process)
        return total


def _cpu_ns(processes):
    """By pid. Ticks of 10 ms would hide a thousand processes that each wake for a moment."""
    used = {}
    for process in processes:
        with contextlib.suppress(OSError):
            used[process.pid] = time.clock_gettime_ns(~process.pid << 3 | 2)  # as clock_getcpuclockid gives it
    return used


def _signal(processes, send):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            send(process)
