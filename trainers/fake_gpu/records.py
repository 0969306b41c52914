"""What a fake GPU says of itself, and what it notes of a run."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Properties:
    """This is what `torch.cuda.get_device_properties` returns, under torch's names."""

    name: str
    total_memory: int
    major: int
    minor: int = 0
    multi_processor_count: int = 132
    L2_cache_size: int = 50 * 2**20
    gcnArchName: str = ""
    is_integrated: int = 0


@dataclass
class Record:
    """A record says what one rank asked of the GPU in one run."""

    calls: list[str] = field(default_factory=list)
    """The calls to the caches and to the communicator, in their order."""
    operators: set[str] = field(default_factory=set)
    """The operators that ran on the GPU, compiled or not."""
    host_operators: set[str] = field(default_factory=set)
    """The operators that made a floating-point matrix on the host."""
    pinned_copies: int = 0
    """The non-blocking copies between the GPU and pinned memory."""
    pageable_copies: int = 0
    """The non-blocking copies between the GPU and other host memory."""
    bytes_left: int = 0
    """The size of the tensors that were still on the GPU when its cache was last emptied."""
