"""What an engine shares with the web server's threads."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pagecast.stream.pipeline.task import Pipeline


@dataclass
class EngineHandle:
    """The engine assigns these attributes, and the server reads them.

    Attributes:
        address: The URL at which other workers reach this worker's server.
        pipeline: None while starting, and on a worker that does not run the model task.
        owner_address: On Kafka, the `address` of the worker that runs the model task.
        source: The kind of input, or "ended" once finite input has been read.
        health: The engine's part of the status. It is replaced, never mutated.
    """

    address: str
    pipeline: Pipeline | None = None
    owner_address: str | None = None
    source: Literal["live", "files", "ended", "simulated"] = "live"
    health: dict[str, Any] = field(default_factory=dict)
