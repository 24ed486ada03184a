"""`Pool`: runs independent tasks. This one runs them here, in turn; `agents.parallel` has one with workers."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Value = TypeVar("Value")


class Pool:
    is_remote = False

    def share(self, value: Value) -> Value:
        """Mark a large object that many tasks refer to, so that each worker is sent it only once. Returns it."""
        return value

    def map(self, tasks: Sequence[Callable[[], Value]]) -> Iterator[Value]:
        """Each task's result, in order. A result must not refer to a shared object."""
        return (task() for task in tasks)


SERIAL = Pool()
