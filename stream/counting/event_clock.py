"""A partition's event clock, which follows record times but needs confirmation for a jump.

A jump is confirmed by an unbroken run of records beyond it: many, or a few that span some time, which one visitor's
wrong clock does not produce. A longer jump needs a longer span.
"""

import numpy as np

from pagecast.models.jit import kernel
from pagecast.models.types import Ints
from pagecast.stream.core.batches import NO_TIME

MIN_CONFIRMATIONS = 3
MAX_CONFIRMATIONS = 50  # This many records confirm a jump, whatever their span.
MAX_CONFIRMATION_SPAN_S = 600


def advance_event_clock(clock: list[int], times_s: Ints, thresholds_s: Ints, lateness_s: int) -> tuple[list[int], int]:
    """Apply record times to an event clock.

    Args:
        clock: The newest confirmed time, then the unconfirmed later times in ascending order, in Unix seconds.
        times_s: The records' times, in partition order.
        thresholds_s: For each record, the confirmed time from which that record is accepted without confirmation.
        lateness_s: The allowed lateness.

    Returns:
        The new clock, and the largest delay of a record behind the confirmed time, in seconds.
    """
    slots = np.zeros(1 + MAX_CONFIRMATIONS, np.int64)
    slots[: len(clock)] = clock
    pending_count, late_by_s = _apply_times(times_s, thresholds_s, slots, len(clock) - 1, lateness_s)
    return slots[: 1 + pending_count].tolist(), late_by_s


@kernel
def _apply_times(
    times_s: Ints, thresholds_s: Ints, clock: Ints, pending_count: int, lateness_s: int
) -> tuple[int, int]:
    """Do `advance_event_clock` in place, on a `clock` with `pending_count` unconfirmed times and spare slots.

    Returns:
        The new `pending_count`, and the largest delay in seconds.
    """
    late_by_s = 0
    for index, time_s in enumerate(times_s):
        if clock[0] >= thresholds_s[index]:
            late_by_s = max(late_by_s, clock[0] - time_s)
            clock[0] = max(clock[0], time_s)
            pending_count = 0
            continue
        while pending_count and clock[pending_count] > time_s + lateness_s:  # This record contradicts those.
            pending_count -= 1
        pending_count += 1
        slot = pending_count
        while slot > 1 and clock[slot - 1] > time_s:
            clock[slot] = clock[slot - 1]
            slot -= 1
        clock[slot] = time_s
        while pending_count:
            jump_s = clock[1] - clock[0]
            min_span_s = lateness_s if clock[0] == NO_TIME else min(jump_s // 4, MAX_CONFIRMATION_SPAN_S)
            span_s = clock[pending_count] - clock[1]
            is_spread = pending_count >= MIN_CONFIRMATIONS and span_s >= max(min_span_s, lateness_s)
            if not (is_spread or pending_count == MAX_CONFIRMATIONS or jump_s <= time_s - thresholds_s[index]):
                break
            for slot in range(pending_count):
                clock[slot] = clock[slot + 1]
            pending_count -= 1
    return pending_count, late_by_s
