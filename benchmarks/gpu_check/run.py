"""Runs the steps, the most valuable first. One that fails or hangs does not cost the others their turn."""

import json
import os
import platform
import re
import signal
import time
import traceback
from collections import Counter
from functools import partial

from benchmarks.gpu_check.brought import GROUPS
from benchmarks.gpu_check.models import BUILDERS, Skipped
from benchmarks.gpu_check.steps import MIB, Steps
from sagemaker_mm.manager.resources.gpus import discover_gpus, read_gpu_memory

ALL_S, STEP_S = 420, 100  # a server that hangs as it stops takes 40 s more
ISOLATIONS = ("process", "shared")


class OutOfTime(BaseException):
    """Not an Exception, which HTTP clients would take for their own."""


def in_order(steps):
    for framework in BUILDERS:
        yield f"{framework}: direct calls", partial(steps.direct, framework)
        for isolation in ("process",) if framework == "pt2" else ISOLATIONS:  # a .pt2 never shares a process
            yield f"{framework}: served, isolation={isolation}", partial(steps.serving, framework, isolation)
        if framework == "pt2":
            yield "pt2: served without a GPU", partial(steps.on_the_cpu_instead, framework)
        if framework == "torchscript":
            for isolation in ISOLATIONS:
                yield f"recovery from a sticky error, isolation={isolation}", partial(steps.sticky_error, isolation)
            yield "507 for a call", steps.call_out_of_memory
            yield "507 for a load", steps.load_out_of_memory
            yield "eviction in store mode", steps.eviction
            for group in GROUPS:
                yield f"as people bring them: {group}", partial(steps.brought, group)


def run(work, device, only, json_file):
    """Gives the exit status."""
    deadline, gpu, where = time.monotonic() + ALL_S, None, "a rehearsal on the CPU"
    if device == "gpu":
        gpu = next(iter(discover_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))), None)
        if not (memory := gpu and read_gpu_memory(gpu)):
            return "NVML shows no GPU. To try the steps on the CPU, pass --rehearse."
        where = f"GPU {gpu}, with {memory.free // MIB:,} of {memory.total // MIB:,} MiB free"
    report = {"host": f"Python {platform.python_version()}, Linux {platform.release()}, {where}", "steps": {}}
    print(report["host"])
    steps = Steps(work, gpu)
    for name, step in in_order(steps):
        if re.search(only, name):
            result = report["steps"][name] = attempt(steps, step, min(STEP_S, int(deadline - time.monotonic())))
            print(f"{result['outcome']:8}{name} ({result['seconds']} s)")
            for line in [*(f"{key}: {value}" for key, value in result["figures"].items()), *result["why"].splitlines()]:
                print(f"{'':10}{line}")
            if json_file:
                json_file.write_text(json.dumps(report, indent=1))
    counts = Counter(each["outcome"] for each in report["steps"].values())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped")))
    return int(counts["failed"] > 0 or counts["passed"] == 0)


def attempt(steps, step, limit_s):
    def interrupt(*_):
        raise OutOfTime

    steps.figures, steps.logs, began = {}, [], time.monotonic()
    outcome, why = "failed", "No time was left for it."
    if limit_s > 0:
        signal.signal(signal.SIGALRM, interrupt)
        signal.alarm(limit_s)
        try:
            step()
            outcome, why = "passed", ""
        except Skipped as reason:
            outcome, why = "skipped", str(reason)
        except (Exception, OutOfTime):
            why = traceback.format_exc(-4)[-3000:] + "".join(steps.logs)[-3000:]
        finally:
            signal.alarm(0)
    return {"outcome": outcome, "seconds": round(time.monotonic() - began), "figures": steps.figures, "why": why}
