"""What an entry of the table declares. It is plain data, which the manager and the front end can import."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sagemaker_mm.specs.model import CodeKind, CodeSpec, ModelSpec


@dataclass(frozen=True, slots=True)
class Surroundings:
    """Where a model's other files may be."""

    folders: Sequence[Path]  # its own, from the nearest outwards
    roots: Sequence[Path]
    confine: Callable[[Path], Path]  # raises for a path outside the roots


@dataclass(frozen=True)
class Sample:
    """A tiny model, which a launcher and its spares load and call before a real one comes."""

    writer: str  # as MODULE:FUNCTION. It writes the model into a folder as a user would, in a process that then ends
    request: bytes = b'{"instances": [[1.0]]}'  # JSON
    # Of one thread each, for good. So only spares run it, and a model with more threads takes no spare.
    starts_pools: bool = False


@dataclass(frozen=True, kw_only=True)
class Framework:
    """One kind of model file, and the library that runs it."""

    name: str
    reported_as: str  # `runtime`, in GET /models/NAME
    module: str = ""  # a `FrameworkModule`, which only a model process imports. Without one, it only adopts
    builds_on: str = ""  # another framework's module, which its launcher imports too
    platform: str = ""  # in the Open Inference Protocol's metadata

    library: str = ""  # as people call it
    package: str = ""  # as code imports it. A launcher imports it for a script that would
    starts_threads_in: tuple[str, ...] = ()  # packages whose lazy modules do, which a fork would lose
    distributions: tuple[str, ...] = ()  # any of which provides it
    remedies: Mapping[str, str] = field(default_factory=dict)  # how to get each module that it needs

    # Given a file, the model that it is or belongs to. Raises for one that claims to be a model and cannot be served.
    recognise: Callable[[Path], Path | None] = lambda file: None
    looks_like: str = ""  # for the message that no model was found
    suffixes: tuple[str, ...] = ()  # of a file that is a whole model
    # A store is listed by names alone, since S3 gives no more.
    likely_suffixes: tuple[str, ...] = ()  # of a file that may be a whole model, and is then an entry
    marks_a_folder: tuple[str, ...] = ()  # patterns of the names that make the folder around them one model
    is_a_variant: Callable[[Path], bool] = lambda model: False  # of a model beside it, which is served instead
    # Its files often lie beside another model, so one is served only where nothing else claims to be the model.
    is_a_last_resort: bool = False
    is_an_ensemble: Callable[[Sequence[Path]], bool] = lambda files: False  # if so, their folder is the model
    defaults_for: Callable[[Sequence[Path]], Mapping[str, object]] = lambda files: {}  # as in sagemaker-mm.toml
    usual_answers: tuple[str, ...] = ()  # the values of `answers` whose readers its launcher imports
    defaults_for_code: Callable[[CodeSpec], Mapping[str, object]] = lambda code: {}  # asked of every script
    # Adds to a model's spec what only this framework knows, once its settings have been read.
    complete: Callable[[ModelSpec, Surroundings], ModelSpec] = lambda spec, around: spec
    completes_code: bool = False  # also the spec of a model that its own code loads
    # Its folder may hold the same model in other formats. A lone one of those is served, and otherwise the folder.
    may_hold_exports: bool = False
    files_of: Callable[[Path], list[Path]] = lambda model: [model]
    # The model is a folder, laid out as for TensorFlow Serving: all its versions load, and an archive may hold several.
    has_version_folders: bool = False

    # Given what a script's model_fn returned and what the script imports, whether this framework can ask it its input.
    adopts: Callable[[object, Sequence[str]], bool] = lambda model, imports: False
    adopter: str = ""  # as MODULE:CLASS, an `Adopted`
    sharer: str = ""  # as MODULE:FUNCTION, what moves its tensors in such a result into the cache of weights
    default_loader: str = ""  # likewise, the model_fn of a script that has none
    old_files_reader: str = ""  # likewise, what teaches the library the formats that it has dropped

    sample: Sample | None = None
    script_sample: Sample | None = None  # one with a model_fn, for the launchers of code that imports `package`
    rehearses_scripts: bool = False  # its launchers are such ones

    # Asked of each of a model's files: whether loading it runs none of its author's code, so that it may share a host.
    is_plain_data: Callable[[Path], bool] = lambda file: False
    uses_a_gpu: bool = True  # if not, its models lease none
    forks_for_a_gpu: bool = False  # its launcher is known to leave CUDA alone. If not, such a host starts by exec
    gpu_releaser: str = ""  # as MODULE:FUNCTION, what gives the device back the memory that its allocator keeps

    binary_module: str | None = None  # stands in for `module` where tensorflow_model_server exists
    prepares_weights_in_a_child: bool = False
    files_named_in: Callable[[Path], list[Path]] = lambda model: []  # unlike `files_of`, this may read the model
    is_self_contained: Callable[[Path], bool] = lambda model: False  # asked of a small one: it maps no other file
    imports_as_it_loads: bool = False  # as a pickle does. Its launcher then imports the same, for the next model
    loads_cleanly: bool = False  # a small model leaves next to no freed memory behind
    runs_code: tuple[CodeKind, ...] = ()  # the kinds that its models may bring, whose adapters its launcher imports
    # By the exception's type and origin, never by words that a caller could have put into its message.
    is_out_of_memory: Callable[[BaseException], bool] = lambda error: False


def is_a(value: object, class_name: str) -> bool:
    """`isinstance`, without importing the class."""
    return any(f"{kind.__module__}.{kind.__name__}" == class_name for kind in type(value).__mro__)


def install_extra(extra: str) -> str:
    return f"Install the '{extra}' extra: pip install 'sagemaker-mm[{extra}]'"
