"""What a profile has gathered so far, within bounds."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

PERIOD = 0.005  # seconds from one tick to the next

_MOST_STACKS = 20_000
_MOST_SITES = 20_000


class CodeSite(NamedTuple):
    file: str
    function: str
    line: int
    source: str
    is_own: bool  # it lies in the model's code, and not in a library


class SampledStack(NamedTuple):
    model: str
    thread: str  # "" for the one that runs execute()
    sites: tuple[CodeSite, ...]  # the outermost first

    @property
    def blamed(self) -> CodeSite:
        """The innermost line that the model's author can change."""
        return next((site for site in reversed(self.sites) if site.is_own), self.sites[-1])


_OVERFLOW = CodeSite("", "(too many different stacks)", 0, "", True)


class ProfileData:
    def __init__(self) -> None:
        self.stacks = Counter[SampledStack]()  # in ticks, as are the next three
        self.idle_stacks = Counter[SampledStack]()
        self.ticks = Counter[str]()  # by model, over all its instances
        self.busy_ticks = Counter[str]()
        self.notes: dict[str, None] = {}
        self._sites: dict[CodeSite, CodeSite] = {}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def keep(self, site: CodeSite) -> CodeSite:
        """One copy of it, which all instances share."""
        if len(self._sites) < _MOST_SITES:
            return self._sites.setdefault(site, site)
        return self._sites.get(site, _OVERFLOW)

    def add(self, stack: SampledStack, ticks: int, is_idle: bool = False) -> None:
        stacks = self.idle_stacks if is_idle else self.stacks
        if len(stacks) >= _MOST_STACKS and stack not in stacks:
            # Its line still counts, without the way there. The sites are bounded too.
            stack = SampledStack(stack.model, "", (_OVERFLOW, stack.blamed))
        stacks[stack] += ticks
