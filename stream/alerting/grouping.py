"""Which alarms form one incident: a page's own, a section's, or the whole site's. The narrowest that fits is chosen.

An alarm is one detector's open surge or drop. A group is a section or the site, and its members are the page alarms
assigned to its incident. Excess is views minus expected views, negated for drops. Depth is the log ratio of 1 + views
to 1 + expected views, negated likewise.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pagecast.models.detection.alarms import GROUP_INCIDENT, OWN_INCIDENT, UNASSIGNED
from pagecast.models.state import SITE_ROW
from pagecast.models.types import Flags, Floats, Ints
from pagecast.stream.alerting.incidents import SITE_SCOPE, Scope, ScopeLevel
from pagecast.stream.core.ranking import find_top_indices
from pagecast.stream.modeling.detectors import AlarmSet, Detectors
from pagecast.stream.modeling.series_table import extract_sections

TOP_PAGE_COUNT = 5
DOMINANT_SHARE = 0.6  # Pages with this share of a group's excess views are its cause.
SITE_COVERAGE_SHARE = 0.9  # A scope with this share of the expected views stands for the whole site.
MAX_EXTRA_DEPTH = 1.0  # An alarm that is deeper than a group's incident by this log ratio is not absorbed by it.
EARLY_EXCESS_SHARE = 0.15  # In an open bucket, a page this far above the whole bucket's forecast is about to alarm.
MAX_SIMULTANEOUS_INCIDENTS = 10  # More new incidents than this are reported as one on the site.
MAX_REMAINING_SHARE = 0.2  # A group's incident can end once no more than this share of its alarms is on.
MIN_DEVIATING_SCORE = 4.0  # When a group's incident ends, a member with a larger score keeps its alarm.


class ScopeTotals(NamedTuple):
    """What a scope had in one bucket."""

    views: float
    expected: float
    top_pages: list[str]  # for a section or the site, the pages with the largest excess


class AlarmGrouper:
    """The surge alarms or the drop alarms of one bucket. It records in each alarm which kind of incident reports it.

    Args:
        detectors: The alarms.
        sign: 1 for surges, -1 for drops.
        views: The bucket's views by row, NaN where not measured.
        expected: The bucket's expected views by row.
        scores: The bucket's errors by row, in standard deviations; or None if the bucket is still open, so that its
            pages pass their thresholds one after another.
    """

    def __init__(self, detectors: Detectors, sign: int, views: Floats, expected: Floats, scores: Floats | None) -> None:
        self._detectors = detectors
        self._alarms = detectors.series
        self._sign = sign
        self._scores = scores
        self._measured_views = views
        self._forecast_views = expected
        self._views = np.nan_to_num(views)
        self._expected = np.nan_to_num(np.where(np.isnan(views), 0, expected))
        self._excess = sign * (self._views - self._expected)

    def get_totals(self, scope: Scope) -> ScopeTotals:
        """Return the views and expected views of `scope`, and its pages with the largest excess."""
        rows = np.flatnonzero(self._select_pages(scope))
        top_rows = rows[:0]
        if scope.level != ScopeLevel.PAGE:
            top_rows = rows[find_top_indices(self._excess[rows], TOP_PAGE_COUNT)]
        summed_rows = np.array([SITE_ROW]) if scope.level == ScopeLevel.SITE else rows
        views = self._measured_views if len(summed_rows) == 1 else self._views
        return ScopeTotals(
            views=float(views[summed_rows].sum()),
            expected=float(self._expected[summed_rows].sum()),
            top_pages=self._get_names(top_rows[self._excess[top_rows] > 0]),
        )

    def get_page_totals(self, row: int) -> ScopeTotals:
        """Return what `get_totals` does for the page at `row`, without a search for its name."""
        return ScopeTotals(float(self._measured_views[row]), float(self._expected[row]), [])

    def count_members(self, scope: Scope) -> int:
        """Return the number of page alarms in `scope` that are assigned to a group's incident."""
        return int((self._select_pages(scope) & self._select_alarms(GROUP_INCIDENT)).sum())

    def was_expected_to_cover_site(self, scope: Scope) -> bool:
        """Return whether `scope` has nearly all of the site's expected views, measured or not."""
        return self._covers_site(scope, self._forecast_views)

    def get_page_ending(self, row: int) -> str | None:
        """Return "ended" or "shifted" if the alarm of the page at `row` has closed, else None."""
        alarm = self._alarms.select_row(row)
        return None if self._is_on(alarm) else alarm.get_ending()

    def close_group_if_over(self, scope: Scope, peak_member_count: int) -> str | None:
        """Release the members of a group's incident if its own alarm and most of theirs have closed.

        After a level shift, this also makes the scope's detectors less sensitive (`AlarmSet.start_settling`).

        Args:
            scope: The section or the site.
            peak_member_count: The most page alarms that the incident has had.

        Returns:
            "ended" or "shifted" if the incident is over, else None.
        """
        pages = self._select_pages(scope)
        group_alarm = self._get_group_alarm(scope)
        members = pages & self._select_alarms(GROUP_INCIDENT)
        if self._is_on(group_alarm) or members.sum() > MAX_REMAINING_SHARE * peak_member_count:
            return None
        self._release_members(pages, members)
        if peak_member_count > 1 and scope.level != ScopeLevel.SITE:
            ending = self._alarms.get_ending(pages & self._alarms.has_lasted())
        else:
            ending = group_alarm.get_ending()
        if ending == "shifted":
            self._alarms.start_settling(pages, self._sign)
        return ending

    def dissolve_site_group(self) -> None:
        """Release the open alarms of the site's incident: unassign those whose series still deviate, clear the rest."""
        rows = self._select_pages(SITE_SCOPE)
        members = rows & self._select_alarms(GROUP_INCIDENT)
        rows[SITE_ROW] = True
        members[SITE_ROW] = self._is_on(self._detectors.site)
        self._release_members(rows, members)
        sections = self._detectors.sections
        sections.clear_alarms(sections.has_sign(self._sign) & sections.has_assignment(GROUP_INCIDENT))

    def absorb_alarms(self, scope: Scope, absorbs_all: bool, depth: float) -> None:
        """Assign new alarms in `scope` to its open incident.

        Unless `absorbs_all`, alarms are assigned only while the group's own alarm is on, and only if they are not far
        deeper than the incident's `depth`.
        """
        if absorbs_all:
            self._assign_alarms(scope)
        elif self._is_on(self._get_group_alarm(scope)):
            depths = self._sign * np.log((1 + self._views) / (1 + self._expected))
            self._assign_alarms(scope, depths < depth + MAX_EXTRA_DEPTH)

    def absorb_site_alarm(self) -> None:
        """Assign the site's alarm to an open incident, so that it fires none of its own."""
        self._detectors.site.assign_alarms(True, GROUP_INCIDENT)

    def choose_new_scopes(self, open_scopes: Collection[Scope], recent_count: int) -> list[Scope]:
        """Assign or clear every unassigned alarm, and return the scopes that need a new incident.

        Args:
            open_scopes: The scopes of the open incidents of this sign.
            recent_count: How many of those incidents have only just fired.
        """
        scopes = list(self._group_by_section(open_scopes))
        site_alarm = self._detectors.site
        if self._is_on(site_alarm) and self._is_unassigned(site_alarm):
            sections = (scope for scope in scopes if scope.level == ScopeLevel.SECTION)
            affected = self._select_alarms(UNASSIGNED) | self._select_any(sections)
            if len(scopes) > 1 and self._expected[affected].sum() > DOMINANT_SHARE * self._expected[SITE_ROW]:
                scopes = [SITE_SCOPE]
            else:
                open_groups = (scope for scope in open_scopes if scope.level != ScopeLevel.PAGE)
                reported = affected | self._select_alarms() | self._select_any(open_groups)
                scopes = self._add_unexplained_scope(scopes, SITE_SCOPE, reported)
        is_widespread = bool(scopes) and len(scopes) + recent_count > MAX_SIMULTANEOUS_INCIDENTS
        if is_widespread or any(
            scope.level == ScopeLevel.SECTION and self._covers_site(scope, self._expected) for scope in scopes
        ):
            scopes = [SITE_SCOPE]
        if SITE_SCOPE not in scopes and SITE_SCOPE not in open_scopes:
            self._clear_if_unassigned(site_alarm)
        for scope in scopes:
            self._assign_alarms(scope)
        return [scope for scope in dict.fromkeys(scopes) if scope not in open_scopes]

    def _group_by_section(self, open_scopes: Collection[Scope]) -> Iterator[Scope]:
        """Yield page and section scopes that cover the unassigned alarms, or the site if there are very many.

        Iterating may clear section alarms and open page alarms, as `_choose_section_scopes` does.
        """
        sections = self._detectors.sections
        alarmed_sections = np.flatnonzero(sections.has_sign(self._sign) & sections.has_assignment(UNASSIGNED))
        rows_by_section: dict[str | None, list[int]] = {
            name: [] for name in self._detectors.section_names.gather(alarmed_sections)
        }
        rows = np.flatnonzero(self._select_alarms(UNASSIGNED))
        section_names = extract_sections(self._detectors.series_names.gather(rows))
        for name, row in zip(section_names.to_list(), rows.tolist(), strict=True):
            rows_by_section.setdefault(name, []).append(row)
        if len(rows_by_section) > 10 * MAX_SIMULTANEOUS_INCIDENTS:
            yield SITE_SCOPE
            return
        for name, section_rows in rows_by_section.items():
            if name:
                yield from self._choose_section_scopes(Scope(ScopeLevel.SECTION, name), section_rows, open_scopes)
            else:
                yield from self._create_page_scopes(section_rows)

    def _choose_section_scopes(self, section: Scope, rows: list[int], open_scopes: Collection[Scope]) -> list[Scope]:
        """Return the scopes for one `section`, given the `rows` of its unassigned page alarms.

        The scopes are the section, one of its subdirectories, or single pages. Unless the section is among them, its
        own unassigned alarm is cleared. A page's alarm may be opened, as in `_add_unexplained_scope`.
        """
        section_alarm = self._get_group_alarm(section)
        affected_rows = rows
        if self._scores is None:
            is_rising = self._select_pages(section) & (self._excess > EARLY_EXCESS_SHARE * self._expected)
            affected_rows = sorted({*rows, *np.flatnonzero(is_rising).tolist()})
        directory = _find_common_directory(self._get_names(np.array(affected_rows, np.int64)))
        if len(affected_rows) > 1 and (
            self._is_on(section_alarm)
            or len(affected_rows) > MAX_SIMULTANEOUS_INCIDENTS
            or self._are_dominant(affected_rows, directory, self._expected)
        ):
            scopes = [directory if self._are_dominant(affected_rows, section, self._excess) else section]
        else:
            scopes = self._create_page_scopes(rows)
            if self._is_on(section_alarm):
                open_sections = (scope for scope in open_scopes if scope.level == ScopeLevel.SECTION)
                reported = self._select_alarms() | self._select_any(open_sections)
                scopes = self._add_unexplained_scope(scopes, section, reported)
        if section not in scopes:
            self._clear_if_unassigned(section_alarm)
        return scopes

    def _add_unexplained_scope(self, scopes: list[Scope], group: Scope, reported: Flags) -> list[Scope]:
        """Account for a `group` whose own alarm is on, given the pages that are `reported` already or by `scopes`.

        Returns:
            `scopes` if those pages explain the group's excess; `scopes` and one more page if that page does; else the
            group alone. The added page's alarm is opened, as a copy of the group's.
        """
        pages = self._select_pages(group)
        excess = self._excess[pages].sum()
        unreported_rows = np.flatnonzero(pages & ~reported)
        is_explained = (pages & reported).any() and self._excess[pages & reported].sum() >= DOMINANT_SHARE * excess
        if is_explained or not len(unreported_rows) or pages.sum() == 1:  # A lone page's own alarm decides.
            return scopes
        top_row = int(unreported_rows[self._excess[unreported_rows].argmax()])
        if not self._excess[top_row] >= DOMINANT_SHARE * excess > 0:
            return [group]
        if not self._alarms.has_sign(0)[top_row]:
            return scopes
        self._detectors.transfer_alarm(self._get_group_alarm(group), top_row)
        return scopes + self._create_page_scopes([top_row])

    def _assign_alarms(self, scope: Scope, is_eligible: Flags | bool = True) -> None:
        """Assign the eligible unassigned page alarms in `scope` to its incident, and those of the groups within it."""
        is_page = scope.level == ScopeLevel.PAGE
        selected = self._select_pages(scope) & self._select_alarms(UNASSIGNED) & is_eligible
        self._alarms.assign_alarms(selected, OWN_INCIDENT if is_page else GROUP_INCIDENT)
        if not is_page:
            sections = self._detectors.sections
            is_inside = self._detectors.section_names.str.starts_with(scope.name).fill_null(False).to_numpy()
            sections.assign_alarms(is_inside & sections.has_sign(self._sign), GROUP_INCIDENT)
        if scope.level == ScopeLevel.SITE and self._is_on(self._detectors.site):
            self.absorb_site_alarm()

    def _release_members(self, rows: Flags, members: Flags) -> None:
        """Unassign the `members` that still deviate. Clear the other members, and the idle detectors among `rows`."""
        assert self._scores is not None
        still_deviate = members & (self._sign * np.nan_to_num(self._scores) > MIN_DEVIATING_SCORE)
        self._alarms.assign_alarms(still_deviate, UNASSIGNED)
        self._alarms.clear_alarms(rows & ~still_deviate & (members | self._alarms.has_sign(0)))

    def _clear_if_unassigned(self, group_alarm: AlarmSet) -> None:
        """Clear `group_alarm` if it is on and unassigned. Call it when narrower incidents explain the alarm."""
        group_alarm.clear_alarms(self._is_on(group_alarm) and self._is_unassigned(group_alarm))

    def _covers_site(self, scope: Scope, expected: Floats) -> bool:
        """Return whether `scope` has nearly all of the site's `expected` views."""
        site_views = np.nansum(expected[SITE_ROW + 1 :])
        return bool(np.nansum(expected[self._select_pages(scope)]) >= SITE_COVERAGE_SHARE * site_views)

    def _are_dominant(self, rows: list[int], scope: Scope, weights: Floats) -> bool:
        """Return whether `rows` have `DOMINANT_SHARE` of the `weights` of `scope`."""
        return bool(weights[rows].sum() >= DOMINANT_SHARE * weights[self._select_pages(scope)].sum())

    def _get_group_alarm(self, scope: Scope) -> AlarmSet:
        """Return the alarm on the total of a section or the site. It is empty if that total has no detector."""
        if scope.level == ScopeLevel.SITE:
            return self._detectors.site
        return self._detectors.find_section_alarm(scope.name)

    def _select_pages(self, scope: Scope) -> Flags:
        """Return a mask of the rows in `scope` that have been measured. The site's own row is never in it."""
        names = self._detectors.series_names
        matches = names == scope.name if scope.level == ScopeLevel.PAGE else names.str.starts_with(scope.name)
        return np.asarray(matches.fill_null(False).to_numpy() & self._is_observed)

    def _select_any(self, scopes: Iterable[Scope]) -> Flags:
        """Return the union of `_select_pages` over `scopes`."""
        mask = np.zeros(len(self._views), np.bool_)
        for scope in scopes:
            mask |= self._select_pages(scope)
        return mask

    def _select_alarms(self, assignment: int | None = None) -> Flags:
        """Return a mask of the pages whose alarm has this sign, and `assignment` if one is given."""
        mask = self._alarms.has_sign(self._sign)
        mask[SITE_ROW] = False
        return mask if assignment is None else mask & self._alarms.has_assignment(assignment)

    def _is_on(self, alarm: AlarmSet) -> bool:
        """Return whether the one `alarm` is open with this sign."""
        return bool(alarm.has_sign(self._sign).any())

    @staticmethod
    def _is_unassigned(alarm: AlarmSet) -> bool:
        """Return whether no incident reports the one `alarm`."""
        return bool(alarm.has_assignment(UNASSIGNED).any())

    def _create_page_scopes(self, rows: list[int]) -> list[Scope]:
        """Return the scope of each of the pages at `rows`."""
        return [Scope(ScopeLevel.PAGE, name) for name in self._get_names(np.array(rows, np.int64))]

    def _get_names(self, rows: Ints) -> list[str]:
        """Return the names of the pages at `rows`."""
        return self._detectors.series_names.gather(rows).to_list()

    @cached_property
    def _is_observed(self) -> Flags:
        """Whether each series has been measured at least once."""
        return self._detectors.is_observed()


def _find_common_directory(pages: list[str]) -> Scope:
    """Return the scope of the deepest directory that contains all of `pages`."""
    return Scope(ScopeLevel.SECTION, os.path.commonprefix(pages).rpartition("/")[0] + "/")  # noqa: RUF071
