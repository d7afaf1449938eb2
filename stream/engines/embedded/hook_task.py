"""The embedded engine's hooks. Each follows `alerts.jsonl` on its own thread and with its own stored position."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import msgspec
import orjson

from pagecast.stream.core.errors import CorruptStateError
from pagecast.stream.engines.embedded.directories import OutputDirectory
from pagecast.stream.hooks.delivery import HookDispatcher, summarize_delivery_stats
from pagecast.stream.hooks.routes import Hook
from pagecast.stream.hooks.services import RESPONSE_TIMEOUT_S
from pagecast.stream.state.files import write_atomically
from pagecast.stream.state.schema import StoredStruct, decode_struct

EXIT_TIMEOUT_S = RESPONSE_TIMEOUT_S + 5  # A slow response, or its timeout, is recorded before the exit.
INTERRUPTED_EXIT_TIMEOUT_S = 1.5
_POLL_INTERVAL_S = 0.1
_RETRY_DELAY_S = 10  # after an OS error
_STATE_FILE_PREFIX = "hook-"

log = logging.getLogger(__name__)


class HookPosition(StoredStruct):
    """A hook's byte offsets in `alerts.jsonl`. They share one JSON object with the state of its dispatcher.

    Attributes:
        start_offset: The end of the file when the hook was added. A restart replays from here to find open incidents.
        delivered_offset: The end of the last alert that was delivered, dropped or not meant for this hook.
    """

    start_offset: int = msgspec.field(name="first")
    delivered_offset: int = msgspec.field(name="sent")


class FileHookTask:
    """Delivers the alerts in `alerts.jsonl` to one hook, in order. With a state, only checkpointed ones are sent.

    Attributes:
        dispatcher: Sends and retries the alerts, and has the delivery statistics.
    """

    def __init__(
        self, hook: Hook, step_s: int, output_directory: OutputDirectory, state_directory: Path | None
    ) -> None:
        """Restore the hook's position and start its thread. A hook that is new to the state gets no earlier alerts.

        The hook's state file is written at once. An invalid one raises as in `_load_hook_state`.

        Args:
            hook: The destination, its filter and its mutes.
            step_s: The bucket length, in seconds.
            output_directory: The directory of `alerts.jsonl`.
            state_directory: The state directory, or None to store nothing.
        """
        self._output_directory = output_directory
        self._alerts_path = output_directory.path / "alerts.jsonl"
        self._state_path = state_directory / f"{_STATE_FILE_PREFIX}{hook.name}.json" if state_directory else None
        end_offset = self._alerts_path.stat().st_size
        self._position = HookPosition(end_offset, end_offset)
        dispatcher_state: dict[str, Any] = {}
        if self._state_path and self._state_path.exists():
            stored, dispatcher_state = _load_hook_state(self._state_path)
            self._position.start_offset = min(stored.start_offset, end_offset)
            self._position.delivered_offset = min(stored.delivered_offset, end_offset)
        self._read_offset = self._position.start_offset
        self._stop = threading.Event()
        self._finish_requested = threading.Event()
        self.dispatcher = HookDispatcher(hook, step_s, self._stop, dispatcher_state, self._save_state)
        self._saved_json = b""
        self._save_state()
        self._thread = threading.Thread(target=self._follow_alerts, daemon=True)
        self._thread.start()

    def finish_delivery(self, timeout_s: float) -> None:
        """Deliver the remaining alerts and end the thread, or stop it after `timeout_s` seconds without progress."""
        self._finish_requested.set()
        previous_offset = -1
        while self._thread.is_alive() and previous_offset != self._position.delivered_offset:
            previous_offset = self._position.delivered_offset
            self._thread.join(timeout_s)
        if self._thread.is_alive():
            self._stop.set()
            hook_name = self.dispatcher.hook.name
            log.error("Hook %s has undelivered alerts. A run with the same --state sends the rest.", hook_name)

    def _follow_alerts(self) -> None:
        """Poll the file and deliver its new alerts, until stopped or for one last pass after `finish_delivery`.

        An `OSError` is logged, and the pass is repeated after `_RETRY_DELAY_S`.
        """
        is_last_pass = False
        while not is_last_pass and not self._stop.is_set():
            is_last_pass = self._finish_requested.wait(_POLL_INTERVAL_S)
            try:
                self._deliver_new_alerts()
            except OSError as error:
                log.error("Hook %s is paused by an I/O error: %s", self.dispatcher.hook.name, error)
                self._finish_requested.wait(_RETRY_DELAY_S)

    def _deliver_new_alerts(self) -> None:
        """Pass each unread, checkpointed alert to the dispatcher, then send what is due and save the position.

        An alert that an earlier run delivered is only replayed, to restore the open incidents. A file that has
        been truncated is read from its start, and a line that is not JSON is skipped.
        """
        position = self._position
        if self._alerts_path.stat().st_size < self._read_offset:  # Log rotation has truncated it.
            self._read_offset = 0
            position.start_offset = 0
            position.delivered_offset = 0
        with self._alerts_path.open("rb") as file:
            file.seek(self._read_offset)
            for line in takewhile(lambda line: line.endswith(b"\n"), file):
                checkpointed_offset = max(self._output_directory.checkpointed_alert_bytes, position.delivered_offset)
                if self._state_path and self._read_offset >= checkpointed_offset:
                    break
                with suppress(orjson.JSONDecodeError):  # The file has been replaced, and this is a partial line.
                    alert = orjson.loads(line)
                    if self._read_offset < position.delivered_offset:
                        self.dispatcher.replay_alert(alert)
                    elif not self.dispatcher.deliver_alert(alert):
                        return
                self._read_offset += len(line)
                position.delivered_offset = max(position.delivered_offset, self._read_offset)
                if b'"live":true' in line:
                    self._save_state()
        self.dispatcher.send_due_alerts()
        self._save_state()

    def _save_state(self) -> None:
        """Atomically write the position and the dispatcher's state to the hook's file, if they have changed.

        It writes nothing without a state directory.
        """
        state_json = orjson.dumps(msgspec.to_builtins(self._position) | self.dispatcher.export_state())
        if self._state_path and state_json != self._saved_json:
            write_atomically(self._state_path, [state_json])
            self._saved_json = state_json


def finish_hook_tasks(tasks: Sequence[FileHookTask], is_interrupted: bool) -> None:
    """Wait for all `tasks` in parallel while they deliver their remaining alerts, less long if `is_interrupted`."""
    timeout_s = INTERRUPTED_EXIT_TIMEOUT_S if is_interrupted else EXIT_TIMEOUT_S
    threads = [threading.Thread(target=task.finish_delivery, args=[timeout_s]) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def read_delivery_stats(state_directory: Path) -> dict[str, Any]:
    """Return the status fields on failed and refused deliveries, from the hooks' files in `state_directory`.

    An invalid file raises as in `_load_hook_state`.
    """
    paths = sorted(state_directory.glob(f"{_STATE_FILE_PREFIX}*.json"))
    return summarize_delivery_stats(
        (path.stem.removeprefix(_STATE_FILE_PREFIX), _load_hook_state(path)[1]) for path in paths
    )


def _load_hook_state(path: Path) -> tuple[HookPosition, dict[str, Any]]:
    """Read a hook's state file, and return its position and the remaining keys, which are its dispatcher's state.

    Raises:
        IncompatibleStateError: An offset is missing or is not an integer.
        CorruptStateError: The file is not JSON.
    """
    try:
        values = orjson.loads(path.read_bytes())
    except orjson.JSONDecodeError:
        raise CorruptStateError(f"{path} is corrupt. Delete it, and that hook resumes with new alerts.") from None
    position_keys = [field.encode_name for field in msgspec.structs.fields(HookPosition)]
    position_values = {key: values.pop(key) for key in position_keys if key in values}
    return decode_struct(position_values, HookPosition, f"The hook position in {path}"), values
