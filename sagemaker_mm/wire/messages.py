"""Everything one process says to another. Both ends are always the same release, so nothing here is versioned."""

import enum
import signal

import msgspec

from sagemaker_mm.errors import ServingError, from_status
from sagemaker_mm.specs.model import ModelSpec
from sagemaker_mm.wire.metrics import CallCounts, ServerStatus
from sagemaker_mm.wire.registrations import DialectConfig, Key, RegistrarQuestion, RegistrarResult
from sagemaker_mm.wire.repository import RepositoryIndex, RepositoryQuestion
from sagemaker_mm.wire.tfs_routes import Target


class Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    """Its class name is its tag on the wire."""


class Failure(Message):
    """The answer to any numbered message that could not be served."""

    id: int
    status: int
    text: str
    label: str = ""

    @classmethod
    def of(cls, error: ServingError, id: int = 0) -> "Failure":
        # File names can hold lone surrogates, which have no encoding.
        return cls(id, error.status, str(error).encode(errors="backslashreplace").decode(), error.label)

    def error(self) -> ServingError:
        return from_status(self.status, self.text, self.label)


# Front end and model process

REQUEST_ID_HEADER = "x-request-id"
TARGET_MODEL_HEADER = "x-amzn-sagemaker-target-model"
HANDLER_FAILED = "InternalServerException"  # a `Failure`'s label
TENANT_HAS_LEFT = "TenantHasLeft"  # another: the call did not begin, and is to be sent elsewhere


def join_address(socket_path: str, tenant: int) -> str:
    """An instance's address. One that has a host to itself is tenant 0."""
    return f"{socket_path}#{tenant}" if tenant else socket_path


def split_address(address: str) -> tuple[str, int]:
    path, _, tenant = address.rpartition("#")
    return (path, int(tenant)) if tenant.isdecimal() else (address, 0)


class Call(Message):
    id: int
    deadline: float  # on the monotonic clock, which all processes share
    headers: dict[str, str]  # names in lower case
    body: bytes
    target: Target | None = None  # without one, the body is a bare payload, for the model's own code if it has any
    query: str = ""
    header_names: list[bytes] | None = None  # as the client spelt them, for models with code of their own
    tenant: int = 0  # which of the host's instances. No number is ever used twice


class Piece(Message):
    """Part of the large body of the next `Call` or `Reply`, so that neither end need hold that body twice."""

    data: bytes


class Cancel(Message):
    """The caller has gone. The call is still answered, so that the front end knows when the model has let go of it."""

    id: int


class Measurement(msgspec.Struct, array_like=True, gc=False):
    """A value that a handler recorded."""

    name: str
    value: float
    is_counter: bool
    labels: dict[str, str]


class Reply(Message):
    id: int
    content_type: str  # empty for none
    body: bytes
    status: int = 200
    headers: dict[str, str] | None = None
    more: bool = False  # it is one piece of a stream, whose first piece has the status and headers
    measurements: list[Measurement] | None = None
    waited_s: float = 0
    batch_size: int = 1
    request_id: str = ""  # filled in by the front end


# Front end and manager


class CheckHealth(Message):
    """Fails while the server should not be sent calls."""


class LoadModel(Message):
    name: str
    url: str


class UnloadModel(Message):
    name: str


class DescribeModel(Message):
    name: str
    by_tfs_name: bool = False


class ListModels(Message):
    after: str
    limit: int


class FindRoute(Message):
    """Answered once a `Route` for the model has been sent."""

    name: str


class ExplainExit(Message):
    """Answered with the `Exit` of the instance at this address."""

    address: str


class ReportOverdue(Message):
    """A call to the instance at this address has timed out."""

    address: str


class GetStatus(Message):
    """Answered with a `ServerStatus`."""


class CountsReport(Message):
    """What a front-end worker has counted since its last report, by the name that was called."""

    by_name: dict[str, CallCounts]
    was_asked: bool


class ReportCounts(Message):
    """Asks a front-end worker for a `CountsReport` now."""


Question = (
    GetStatus
    | RegistrarQuestion
    | ReportOverdue
    | CheckHealth
    | LoadModel
    | UnloadModel
    | DescribeModel
    | ListModels
    | FindRoute
    | ExplainExit
    | RepositoryQuestion
)


class Ask(Message):
    """A numbered question, which gets an `Answer` or a `Failure` with the same number."""

    id: int
    question: Question


class InstanceInfo(msgspec.Struct, rename="camel"):
    pid: int
    rest_port: int | None
    grpc_port: int | None
    gpu: str | None
    device: str


class ModelInfo(Message):
    name: str
    url: str
    state: str
    runtime: str
    tfs_name: str
    memory_bytes: int | None  # measured for `DescribeModel` only
    last_error: str | None
    instances: list[InstanceInfo]
    isolation: str = "process"
    isolation_reason: str | None = None  # why it has a process of its own, though it was asked to share
    advises_batch_transform: bool = False
    passed_over: list[str] = []


class ModelPage(Message):
    urls: dict[str, str]  # by name, in order
    has_more: bool


class Exit(Message):
    """How an instance ended, and what to do with the calls that it held."""

    failure: Failure  # for the calls that it never answered
    resend_after: float  # calls sent later than this had not begun, and go to its successor
    was_ordered: bool  # the manager ended it, so the calls queued behind the running ones go there too


Result = ServerStatus | RegistrarResult | ModelInfo | ModelPage | RepositoryIndex | Exit | None


class Answer(Message):
    id: int
    result: Result


class Route(Message):
    """Where a model's instances take calls. A front-end worker keeps it until it is withdrawn."""

    name: str
    addresses: list[str]
    timeout_s: float
    capacity: int  # calls that may be running or waiting
    calls_at_once: int
    runs_code: bool


class RouteWithdrawn(Message):
    name: str


class Keys(Message):
    """TorchServe's tokens, under their names in key_file.json."""

    by_name: dict[str, Key]


class FrontEndConfig(msgspec.Struct):
    manager_pid: int
    manager_address: str
    workers: int
    scratch: str
    max_request_bytes: int
    request_limit_name: str
    queue_size: int
    queue_bytes: int
    held_bytes: int  # the memory that each worker may hold for its clients
    client_timeout_s: float
    single_model: str | None  # its name, in single-model mode
    execution_parameters: dict[str, int | str]
    gunicorn_timeout_s: int
    gunicorn_log_level: str
    log_format: str
    has_metrics: bool
    dialect: DialectConfig | None
    grpc_address: str | None = None
    tls_files: tuple[str, str] | None = None  # the certificate and its key
    has_nested_names: bool = False  # as a store does


# Manager and launcher or model process

INHERITED_SOCKET_FD = 3  # where a spawned process finds the socket that the manager gave it
BROKEN_GPU_EXIT_CODE = 213  # of a host that leaves, between calls, because its CUDA context is beyond use
SHOW_STACK_SIGNAL = signal.SIGRTMIN + 5  # one that models' code is unlikely to use


class Started(Message):
    """A launcher has imported its framework, or a model process has become the manager's child."""

    pid: int
    modules: list[str] = []  # the top-level ones that a launcher has imported
    has_started_cuda: bool = False  # then no child of that launcher could use its GPU


class Fork(bytes, enum.Enum):
    """The byte that carries a new process's descriptors to its launcher."""

    NOW = b"n"
    SPARE = b"s"  # nobody waits for it, so it rehearses before it reports in


class Preload(Message):
    """Asks a launcher to import these, and is answered with `Started`."""

    modules: list[str]
    example: ModelSpec | None = None  # a model whose lesson it is to learn


class CodeOptions(msgspec.Struct):
    """The server's settings that bear on models' own code."""

    default_accept: str
    log_level: int
    installs_requirements: bool
    server_kind: str | None  # "TorchServe" or "MMS", when this server stands in for one
    envelope: str | None
    decodes_input: bool
    limits_image_pixels: bool
    logs_metrics: bool


class ContainerOptions(msgspec.Struct, frozen=True):
    """The server's settings that bear on a model which answers as one of AWS's containers."""

    default_accept: str | None = None
    is_batch: bool = False
    inference_output: str | None = None
    trusts_remote_code: bool = False


class BinaryOptions(msgspec.Struct):
    """How to run tensorflow_model_server."""

    path: str
    batching: dict[str, int]  # its batching parameters; empty for none


class WeightCache(msgspec.Struct):
    folder: str  # the whole cache's
    limit_bytes: int


class Assignment(Message):
    """All that a host needs to load and serve one instance."""

    name: str
    spec: ModelSpec
    address: str
    grpc_address: str  # for the server behind the gRPC port
    scratch: str  # a path for this instance's files; not yet made
    single_model: bool
    threads: int
    inter_op_threads: int
    has_gpu: bool
    gpu_memory_fraction: float  # for TensorFlow; 0 without a GPU
    binary: BinaryOptions | None
    invoke_timeout_s: float
    queue_size: int
    max_request_bytes: int
    max_response_bytes: int
    response_limit_name: str
    code_options: CodeOptions
    activity_slot: int
    guesses_csv_headers: bool
    weight_cache: WeightCache | None
    container: ContainerOptions = ContainerOptions()
    tenant: int = 0  # its number in a shared host
    manager_address: str = ""  # for a model that calls others


class Serving(Message):
    """A host's report that its assignment has loaded."""

    device: str
    summary: list[str]  # of its inputs and outputs, for `check`; empty where there are many models
    heavy_imports: list[str]  # that its launcher had not made


class PortLost(Message):
    """Its report that another program took a leased port."""

    text: str


class Drain(Message):
    """Take no new connections, and exit when the present ones have closed."""


# Manager and shared host. A load that fails is reported as a `Failure` with the tenant's number.


class Share(Message):
    """In place of a host's only `Assignment`: any number will follow."""

    address: str
    grpc_address: str
    activity_slot: int  # the host's own, beside one for each tenant
    max_request_bytes: int
    has_gpu: bool


class Release(Message):
    """Finish this tenant's queued calls, and unload it."""

    tenant: int


class Admitted(Message):
    tenant: int
    device: str
    grown_bytes: int  # of the host
    took_s: float


class Released(Message):
    tenants: list[int]
    freed_bytes: int


class Crowding(Message):
    """A tenant takes so much of the host's time that the others wait."""

    tenant: int
    reason: str
