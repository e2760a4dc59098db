"""Small sums in the middle of a step, between processes whose nodes may have taken different ways through it."""

from torch import Tensor

from litflock.strategies.gossip.net.sums import Sums

#: What a process is waiting for. The least topic is served first, among the processes that name it.
Topic = tuple[int, ...]


class Meetings:
    """Every process comes to every meeting, so one whose nodes skip a layer or a batch can make no other hang."""

    def __init__(self, sums: Sums) -> None:
        self._sums = sums
        #: The meetings so far, which is the same on every process.
        self.count = 0

    def attend(self, topic: Topic, part: Tensor | None = None) -> tuple[Topic, list[Tensor]]:
        """One meeting. Returns the topic that it has served, and the parts that were brought for that."""
        heard = self._sums.all_gather("exchange", (topic, part))
        served = min(each for each, _ in heard)
        self.count += 1
        return served, [part for each, part in heard if each == served and part is not None]

    def wait_for(self, topic: Topic, part: Tensor | None = None) -> list[Tensor]:
        """Attend until this topic is served. Returns its parts, in the order of the ranks."""
        while True:
            served, parts = self.attend(topic, part)
            if served == topic:
                return parts
