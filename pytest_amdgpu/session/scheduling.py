"""Deals tests to xdist's workers in their order, and lets the timed ones run with no other worker left."""

from typing import Any

from xdist.scheduler import LoadScheduling

from pytest_amdgpu.session.node_ids import key_of, runs_alone

_HELD = 2
"""A worker starts a test only once it knows the next, or that there is none."""


class InOrder(LoadScheduling):  # type: ignore[misc]
    """An xdist scheduler that hands tests out in the order in which they were collected.

    xdist's own batches would give one worker all the cells that matter most, and leave a long tail.
    """

    collection: list[str] | None
    _replacements_to_come = 0

    def add_node(self, node: Any) -> None:
        self._replacements_to_come = max(0, self._replacements_to_come - 1)
        super().add_node(node)

    def schedule(self) -> None:
        if self.collection is None and self._check_nodes_have_same_collection():
            self.collection = next(iter(self.node2collection.values()))
            self.pending[:] = range(len(self.collection))
            for node in self.nodes:
                self._deal(node, 1)
        for node in self.nodes if self.collection else ():
            self.check_schedule(node)

    def check_schedule(self, node: Any, duration: float = 0) -> None:
        if node.shutting_down or node not in self.node2collection:
            return
        self._deal(node, _HELD)
        is_starved = len(self.node2pending[node]) < _HELD
        if not self.pending or (is_starved and any(not other.shutting_down for other in self._others(node))):
            node.shutdown()

    def remove_node(self, node: Any) -> str | None:
        self._replacements_to_come += bool(self.node2pending[node])
        crashed_in: str | None = super().remove_node(node)
        self.pending.sort()
        for other in self.nodes if self.collection else ():
            self.check_schedule(other)
        return crashed_in

    def _deal(self, node: Any, most: int) -> None:
        while self.collection and self.pending and len(self.node2pending[node]) < most and not node.shutting_down:
            has_company = self._others(node) or self._replacements_to_come
            if has_company and runs_alone(key_of(self.collection[self.pending[0]])):
                return
            self._send_tests(node, 1)

    def _others(self, node: Any) -> list[Any]:
        return [other for other in self.nodes if other is not node]
