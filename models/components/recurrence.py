"""Recurring impulses: one that repeats in the same seasonal slot is moved into the season.

That takes three consecutive cycles, since a weekend is two days, or the same hour in two consecutive weeks. Few slots
have impulses, so they are kept in a bounded table that evicts the entry of smallest magnitude.
"""

from pagecast.models.calendar import DAYS_PER_WEEK
from pagecast.models.config import ModelConfig
from pagecast.models.jit import inline
from pagecast.models.types import Floats, Record, create_record_dtype

CYCLE_COUNT = 3  # cycles stored per slot
QUANTIZATION_STEP = 1 / 16  # of the 8-bit errors, in log(1 + views)
MAX_SLOTS = 52  # capacity of the table

STATE = create_record_dtype(
    entry_count="i2",  # table entries in use
    slots=f"({MAX_SLOTS},)i2",  # season index of each entry
    errors=f"({MAX_SLOTS},{CYCLE_COUNT})i1",  # quantized impulse errors, or 0, by cycle number modulo CYCLE_COUNT
)


@inline
def track_impulse(state: Record, season: Floats, bucket_time: Record, config: ModelConfig, error: float) -> None:
    """Record a bucket's impulse error in `state`, and add it to `season` if it has recurred in that slot.

    Args:
        state: Recurrence `STATE` record of the series.
        season: Season vector of the series, shape (season_length,).
        bucket_time: `BUCKET_TIME` record of the bucket.
        config: Constants of the step and the model.
        error: Observed minus expected log(1 + views); 0 outside impulses.
    """
    if state.entry_count == 0 and error == 0:
        return
    week = (bucket_time.day + 3) // DAYS_PER_WEEK
    if config.buckets_per_day > 1 and _absorb_if_recurring(state, season, bucket_time.week_slot, week, 2, error):
        error = 0.0
    cycle = bucket_time.day if config.buckets_per_day > 1 else week
    _absorb_if_recurring(state, season, bucket_time.cycle_slot, cycle, CYCLE_COUNT, error)


@inline
def clear_entries(state: Record) -> None:
    """Discard all impulses tracked in a recurrence `STATE` record."""
    state.entry_count = 0


@inline
def _absorb_if_recurring(
    state: Record, season: Floats, slot: int, cycle: int, required_cycles: int, error: float
) -> bool:
    """Record one slot's impulse error in `state`, and move it into `season` if earlier cycles had a similar one.

    Args:
        state: Recurrence `STATE` record of the series.
        season: Season vector of the series, shape (season_length,).
        slot: Index into the season vector.
        cycle: Number of the current day or week.
        required_cycles: Consecutive cycles, including this one, whose errors must agree within a factor of 2.
        error: Observed minus expected log(1 + views); 0 outside impulses.

    Returns:
        Whether `season` was changed.
    """
    index = _find_or_add_entry(state, slot, abs(_quantize_error(error)))
    if index < 0:
        return False
    errors = state.errors[index]
    errors[cycle % CYCLE_COUNT] = _quantize_error(error)
    if _get_max_magnitude(state, index) == 0:  # Remove the entry, by moving the last one over it.
        state.entry_count -= 1
        state.slots[index] = state.slots[state.entry_count]
        for position in range(CYCLE_COUNT):
            errors[position] = state.errors[state.entry_count, position]
        return False
    if error == 0:
        return False
    smallest_error = error
    for lag in range(1, required_cycles):
        earlier_error = errors[(cycle - lag) % CYCLE_COUNT] * QUANTIZATION_STEP
        if not 0.5 < earlier_error / error < 2:
            return False
        if abs(earlier_error) < abs(smallest_error):
            smallest_error = earlier_error
    season[slot] += smallest_error
    # If the next cycle lacks the impulse, the opposite error counts as recurring at once and reverts the change.
    for position in range(CYCLE_COUNT):
        errors[position] = _quantize_error(-smallest_error)
    return True


@inline
def _find_or_add_entry(state: Record, slot: int, magnitude: int) -> int:
    """Return the table index of a seasonal slot, adding an empty entry to `state` if it has none.

    In a full table, the new entry replaces the one of smallest magnitude.

    Args:
        state: Recurrence `STATE` record of the series.
        slot: Index into the season vector.
        magnitude: Absolute quantized error of the new impulse.

    Returns:
        The index, or -1 if the slot has no entry and `magnitude` is 0 or too small to evict another.
    """
    for existing in range(state.entry_count):
        if state.slots[existing] == slot:
            return existing
    if magnitude == 0:
        return -1
    index = int(state.entry_count)
    if index < MAX_SLOTS:
        state.entry_count += 1
    else:
        index = 0
        for candidate in range(MAX_SLOTS):
            if _get_max_magnitude(state, candidate) < _get_max_magnitude(state, index):
                index = candidate
        if 2 * _get_max_magnitude(state, index) > magnitude:  # Slots of one long impulse must not evict each other.
            return -1
    state.slots[index] = slot
    for cycle in range(CYCLE_COUNT):
        state.errors[index, cycle] = 0
    return index


@inline
def _get_max_magnitude(state: Record, index: int) -> int:
    """Return the largest absolute quantized impulse error over the stored cycles of table entry `index`."""
    return int(max(abs(state.errors[index, 0]), abs(state.errors[index, 1]), abs(state.errors[index, 2])))


@inline
def _quantize_error(error: float) -> int:
    """Encode an `error` in log(1 + views) as an integer from -127 to 127, in units of `QUANTIZATION_STEP`."""
    return round(min(max(error / QUANTIZATION_STEP, -127), 127))
