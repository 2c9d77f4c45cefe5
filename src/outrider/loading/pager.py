"""Brings in a packed model's experts as steps choose them."""

from collections import defaultdict

from torch import Tensor

from outrider.loading.files import Extent
from outrider.ops.pages import disk_reads, start_reading


class ExpertPager:
    """For one layer. The system decides which experts stay in memory. Left to it, each missing page
    would also be read only when a kernel stalls on it; here the disk gets all of them at once."""

    def __init__(self) -> None:
        self._extents: dict[int, list[Extent]] = defaultdict(list)
        self._unverified: set[int] = set()
        self._disk_reads, self.is_short = 0, False  # of memory

    @property
    def has_experts(self) -> bool:
        return bool(self._extents)

    def add(self, expert: int, extents: list[Extent]) -> None:
        self._extents[expert] += extents
        self._unverified.add(expert)

    def __call__(self, choices: Tensor) -> None:
        chosen = {int(x) for x in choices.numpy().ravel().tolist() if x in self._extents}
        new = chosen & self._unverified
        before, self._disk_reads = self._disk_reads, disk_reads()
        missing = chosen - new if self._disk_reads > before else set()
        if self.is_short:  # or else new ones are left to faults, which bring in huge pages
            missing |= new
        wanted = [self._extents[expert] for expert in sorted(missing)]
        for extents in zip(*wanted):  # as they will be needed: every gate before any down matrix
            for extent in extents:
                start_reading(extent.data)
        for expert in new:
            for extent in self._extents[expert]:
                extent.verify()
            self._unverified.remove(expert)
