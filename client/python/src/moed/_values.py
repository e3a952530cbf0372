"""The plain values that calls take and give."""

from __future__ import annotations

import dataclasses
import enum
import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar

if TYPE_CHECKING:
    from ._model import Adapter

    # One adapter for all rows, one for each of as many equal parts of the rows, or one for each range of rows.
    Adapters = Adapter | list[Adapter | None] | Mapping[range, Adapter | None] | None

T = TypeVar("T")


class Priority(enum.IntEnum):
    """When clients contend, a higher priority gets more of the device's time."""

    LOW = -1
    NORMAL = 0
    HIGH = 1


class Feature(enum.IntFlag):
    """What a daemon may support, as `enum moe_feature`."""

    CUDA_IPC = 1
    CUDA_VMM = 2
    REASONS = 4
    IDENTITY = 8
    EXPERTS_INFO = 16
    DIRECT_CPU = 32
    MAILBOX = 64
    UPLOADS = 128
    EXPERT_COUNTS = 256
    DIRECT_GPU = 512


@dataclasses.dataclass(frozen=True)
class DaemonInfo:
    """What `moe_daemon_version()` and `moe_daemon_features()` give."""

    version: str
    features: Feature


class Options(TypedDict, total=False):
    """The keywords of every operation."""

    adapter: Adapters
    priority: Priority
    deadline: float  # in seconds from arrival, by when every row must have started
    dtype: Any  # of y; by default that of x
    x_scale: float  # an FP8 value is its code times the scale
    y_scale: float


class SubmitOptions(Options, total=False):
    """A future can also carry a routing report."""

    report: bool
    load_balance_alpha: float
    logits: Any  # [..., experts]: gives the report its losses when the caller routes


@dataclasses.dataclass(frozen=True)
class LayerInfo:
    """As `struct moe_layer_info`."""

    number: int
    hidden: int
    expert_hidden: int
    width: int
    experts: int
    top_k: int
    max_top_k: int
    shared_width: int
    vocabulary: int
    chunk_rows: int
    weight_bytes: int
    fingerprint: int
    format: str
    device: str
    gpu_uuid: str | None
    identity: int | None = None  # None if the daemon lacks Feature.IDENTITY


@dataclasses.dataclass(frozen=True)
class RoutingReport:
    """As `struct moe_routing_report`."""

    expert_counts: tuple[int, ...]
    most_loaded: int
    least_loaded: int
    imbalance: float
    chance_imbalance: float
    imbalance_level: str
    load_balance_loss: float
    z_loss: float


@dataclasses.dataclass(frozen=True)
class Outcome:
    """As `struct moe_result`: how a request ran."""

    queue_ns: int
    compute_ns: int
    batches: int
    batch_rows: int
    batch_clients: int
    report: RoutingReport | None


def from_struct(kind: type[T], struct: Any, **given: Any) -> T:
    """Copies the fields of a dataclass from their namesakes in a struct."""
    values = {name: getattr(struct, name) for name in inspect.get_annotations(kind) if name not in given}
    return kind(**given, **{name: v.decode() if isinstance(v, bytes) else v for name, v in values.items()})


def outcome_of(result: Any) -> Outcome:
    report = None
    if result.report:
        struct = result.report.contents
        report = from_struct(RoutingReport, struct, expert_counts=tuple(struct.expert_counts[: struct.n_experts]))
    return from_struct(Outcome, result, report=report)
