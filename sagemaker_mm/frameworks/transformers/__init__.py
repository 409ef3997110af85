"""Hugging Face's folders: models of transformers and sentence-transformers, and adapters of peft."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from sagemaker_mm.errors import ServingError
from sagemaker_mm.frameworks.declaration import Framework, Surroundings, install_extra
from sagemaker_mm.frameworks.hugging_face import folders
from sagemaker_mm.frameworks.hugging_face.bases import find_base
from sagemaker_mm.frameworks.hugging_face.folders import ADAPTER_CONFIG, CONFIG, MODULES, read_json, weights_in
from sagemaker_mm.specs.config import HUGGING_FACE
from sagemaker_mm.specs.model import CodeKind, CodeSpec, Lesson, ModelSpec, Pretrained

_TOOLKIT = b"sagemaker_huggingface_inference_toolkit"
_SMALL_FILES = (".json", ".txt", ".model", ".spm", ".codes", ".jinja", ".py")


def _recognise(file: Path) -> Path | None:
    folder = file.parent
    if file.name == MODULES and any(folder.glob("0_*/*")):  # sentence-transformers once kept the weights there
        return folder
    if file.name == MODULES and not (folder / CONFIG).is_file() and (weights_in(folder) or any(folder.glob("*_0_*/*"))):
        return folder  # a table of static vectors, or a router
    if file.name not in (CONFIG, ADAPTER_CONFIG) or not (weights := weights_in(folder)):
        return None
    if not read_json(file).keys() & {"model_type", "architectures", "peft_type"}:
        return None
    for each in weights:
        with each.open("rb") as content:
            if content.read(32).startswith(b"version https://git-lfs"):
                raise ServingError(f"{each} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    return folder


def _files_of(folder: Path) -> list[Path]:
    """Of the weights, only the form that will be loaded."""
    places = [folder, *folder.glob("*[0-9]_[A-Z]*/")]
    return [
        file
        for each in places
        for file in (*weights_in(each), *(f for f in each.iterdir() if f.suffix in _SMALL_FILES))
    ]


def _lies_beside_a_model(code: CodeSpec) -> bool:
    folder = Path(code.model_dir)
    if code.kind is not CodeKind.TOOLKIT or (not code.has_model_fn and any(folder.glob("model.pt*"))):
        return False  # that file is what the default model_fn of AWS's Torch container loads
    try:
        return any(_recognise(folder / name) for name in (CONFIG, ADAPTER_CONFIG, MODULES))
    except (ServingError, OSError):  # a script may keep what it likes under those names
        return False


def _defaults_for_code(code: CodeSpec) -> Mapping[str, object]:
    imports_the_toolkit = code.kind is CodeKind.TOOLKIT and _TOOLKIT in Path(code.entry).read_bytes()
    return {"answers": HUGGING_FACE} if imports_the_toolkit or _lies_beside_a_model(code) else {}


def _complete(spec: ModelSpec, around: Surroundings) -> ModelSpec:
    if (code := spec.code) and not _lies_beside_a_model(code):
        return spec
    (path,) = spec.servables[0].versions.values()
    folder = Path(path)
    if code and not code.has_model_fn:
        spec = replace(spec, code=replace(code, heavy_imports=sorted({*code.heavy_imports, "torch", "transformers"})))
    elif code and (
        folders.is_an_adapter(folder) or not {"transformers", "sentence_transformers"} & {*code.heavy_imports}
    ):
        return spec
    base = find_base(folder, spec.config.base_model, around) if folders.is_an_adapter(folder) else None
    words = base if base and not folders.has_tokenizer(folder) else folder
    kind = folders.architecture_of(base or folder), folders.sentence_model_in(folder), spec.config.task, bool(base)
    return replace(
        spec,
        size_bytes=spec.size_bytes + sum(map(os.path.getsize, weights_in(base) if base else ())),
        pretrained=Pretrained(path, str(base) if base else None),
        lesson=Lesson(
            f"{kind} {folders.tokenizer_digest(words)}", "sagemaker_mm.frameworks.transformers.lessons:learn"
        ),
    )


TRANSFORMERS = Framework(
    name="transformers",
    reported_as="transformers",
    module="sagemaker_mm.frameworks.transformers.runtime",
    platform="transformers",
    library="Transformers",
    package="transformers",
    distributions=("transformers",),
    remedies=dict.fromkeys(
        ["transformers", "peft", "sentence_transformers", "soundfile"], install_extra("transformers")
    ),
    recognise=_recognise,
    looks_like="a Hugging Face folder",
    marks_a_folder=(MODULES, "adapter_model.bin", "pytorch_model.bin.index.json"),
    may_hold_exports=True,
    defaults_for=lambda files: {"answers": HUGGING_FACE},
    usual_answers=(HUGGING_FACE,),
    defaults_for_code=_defaults_for_code,
    files_of=_files_of,
    complete=_complete,
    completes_code=True,
    forks_for_a_gpu=True,
    old_files_reader="sagemaker_mm.frameworks.transformers.dropped:restore_if_needed",
)
