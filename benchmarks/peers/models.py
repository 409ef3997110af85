"""The models that are served, and the check on their answers."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import ONE_QUIET_THREAD, REPOSITORY, Failure
from benchmarks.peers.effort import FULL


@dataclass(frozen=True)
class Model:
    name: str
    file: Path
    batched: bool
    rows: list[dict[str, list]]  # a request each, by input name
    photo: bytes | None  # sent in place of a row
    answers: list[list[float]]
    tolerance: float

    def check(self, case, answer):
        expected = self.answers[case]
        pairs = zip(answer, expected, strict=False)
        if len(answer) != len(expected) or not all(abs(got - right) <= self.tolerance for got, right in pairs):
            raise Failure(f"{self.name} answered {answer[:4]}, not {expected[:4]}")


class Models:
    """Builds each family on first use, and again when the builder has changed."""

    def __init__(self, folder):
        counts = FULL.zipf_models, FULL.models_of_a_kind, FULL.rounds
        builders = map(Path(__file__).with_name, ("model_builder.py", "kind_builders.py", "cases.py"))
        sources = b"".join(map(Path.read_bytes, builders)) + repr(counts).encode()
        self._folder, self._stamp = folder, f"built-{hashlib.sha256(sources).hexdigest()[:12]}"

    def get(self, family, number=0, batched=False):
        folder = self._built(family) / str(number)
        photo = folder / "photo.jpg"
        return Model(
            name=f"{family}_{number}{'_batched' * batched}",
            file=next(folder.glob("model.*"), folder / "1"),  # a SavedModel is a version folder
            batched=batched,
            photo=photo.read_bytes() if photo.exists() else None,
            **json.loads((folder / "cases.json").read_text()),
        )

    def many(self, family, count):
        return [self.get(family, number) for number in range(count)]

    def _built(self, family):
        root = self._folder / family
        if not (root / self._stamp).exists():
            print(f"Building the {family} models", file=sys.stderr)
            shutil.rmtree(root, ignore_errors=True)
            root.mkdir(parents=True)
            command = [sys.executable, "-m", "benchmarks.peers.model_builder", family, root]
            subprocess.run(command, check=True, cwd=REPOSITORY, env=os.environ | ONE_QUIET_THREAD, stdout=sys.stderr)
            (root / self._stamp).touch()
        return root
