"""Plays the dealing of cells to xdist's workers, from the time that each cell takes."""

import heapq
from collections.abc import Container, Sequence
from types import SimpleNamespace

from pytest_amdgpu.session.scheduling import InOrder

Span = tuple[float, float, int]
"""A test's start, its end, and how many workers were alive."""


class Node:
    def __init__(self) -> None:
        self.queue: list[int] = []
        self.shutting_down = self.is_busy = False
        self.gateway = SimpleNamespace(id="gw")

    def send_runtest_some(self, indices: list[int]) -> None:
        assert not self.shutting_down
        self.queue += indices

    def shutdown(self) -> None:
        self.shutting_down = True


def play(ids: Sequence[str], seconds: Sequence[float], workers: int, dies_in: Container[int] = ()) -> list[Span]:
    """Runs the scheduler as xdist would."""
    options = {"tx": ["popen"] * workers, "maxschedchunk": None}
    scheduler = InOrder(SimpleNamespace(getoption=options.get, getvalue=options.get))
    now = 0.0
    running: list[tuple[float, int, Node]] = []
    spans: dict[int, Span] = {}

    def join() -> None:
        scheduler.add_node(node := Node())
        scheduler.add_node_collection(node, ids)
        if scheduler.collection_is_completed:
            scheduler.schedule()

    for _ in range(workers):
        join()
    while scheduler.nodes:
        for node in scheduler.nodes:
            node.shutting_down |= scheduler.tests_finished
        idle = [node for node in scheduler.nodes if not node.is_busy]
        if ready := next((node for node in idle if len(node.queue) > (not node.shutting_down)), None):
            ready.is_busy, index = True, ready.queue.pop(0)
            assert index not in spans
            spans[index] = (now, now + seconds[index], len(scheduler.nodes))
            heapq.heappush(running, (now + seconds[index], index, ready))
        elif ended := next((node for node in idle if node.shutting_down), None):
            assert scheduler.remove_node(ended) is None
        else:
            now, index, node = heapq.heappop(running)
            node.is_busy = False
            if index in dies_in:
                assert scheduler.remove_node(node) == ids[index]
                join()
            else:
                scheduler.mark_test_complete(node, index)
    return [spans[index] for index in range(len(ids))]
