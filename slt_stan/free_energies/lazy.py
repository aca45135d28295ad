"""A value that is computed when it is first asked for."""

import pickle
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cloudpickle

T = TypeVar("T")


class Lazy(Generic[T]):
    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._made = make, list[T]()

    @classmethod
    def of(cls, value: T) -> "Lazy[T]":
        ready = cls(lambda: value)
        ready()
        return ready

    @property
    def is_ready(self) -> bool:
        return bool(self._made)

    def __call__(self) -> T:
        if not self._made:
            self._made.append(self._make())
            self._make = self._made.pop  # lets go of what the computation held
        return self._made[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Results go between processes, and plain pickle takes no closure."""
        if self._made:
            return Lazy.of, (self._made[0],)
        return _unpickled, (cloudpickle.dumps(self._make),)


def _unpickled(make: bytes) -> Lazy[Any]:
    return Lazy(pickle.loads(make))
