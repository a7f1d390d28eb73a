"""Agreement between the processes of a distributed run. With one process, all of it is free."""

import contextlib
import contextvars
import functools
import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ._messages import fact_name

Result = TypeVar("Result")
_SUBJECT = contextvars.ContextVar[object]("subject", default=None)
"""That of ``lead``, while the other processes wait for its calls."""


def is_leader() -> bool:
    """Whether this is the one process that prints and writes."""
    return jax.process_index() == 0


def gather(message: Any) -> list[Any]:
    """Every process's message, which is anything that JSON holds."""
    if jax.process_count() == 1:
        return [message]
    text = np.frombuffer(json.dumps(message).encode(), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    # Rounding the length up keeps the number of compiled exchanges small.
    padded = np.pad(text, (0, max(256, 1 << longest.bit_length()) - len(text)), constant_values=32)
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def gather_array(array: np.ndarray) -> list[np.ndarray]:
    """Every process's array. They travel as bytes, which JAX's precision does not change."""
    if jax.process_count() == 1:
        return [array]
    return [x.view(array.dtype) for x in multihost_utils.process_allgather(array.view(np.uint8))]


def from_leader(arrays: Any) -> Any:
    """The leader's pytree of host arrays. The others give one of the same shapes."""
    if jax.process_count() == 1:
        return arrays
    leaves, tree = jax.tree.flatten(jax.tree.map(np.asarray, arrays))
    content = np.frombuffer(b"".join(x.tobytes() for x in leaves), np.uint8)
    sent = multihost_utils.broadcast_one_to_all(content)
    parts = np.split(sent, np.cumsum([x.nbytes for x in leaves[:-1]], dtype=int))
    shaped = [x.copy().view(y.dtype).reshape(y.shape) for x, y in zip(parts, leaves)]
    return jax.tree.unflatten(tree, shaped)


def _broadcast(message: Any) -> Any:
    """The leader's message, which is anything that can be pickled. The others' is ignored."""
    content = np.frombuffer(pickle.dumps(message if is_leader() else None), np.uint8)
    # Rounding the length up keeps the number of compiled exchanges small.
    bits = int(multihost_utils.broadcast_one_to_all(np.int32(len(content).bit_length())))
    sent = multihost_utils.broadcast_one_to_all(np.resize(content, max(4096, 1 << bits)))
    return message if is_leader() else pickle.loads(sent.tobytes())


def lead(subject: object, algorithm: Callable[[], Result]) -> Result:
    """Run an algorithm in the leading process alone, and give its result to all.

    The others join in whenever it calls an ``announced`` method of the ``subject``. If each ran the
    algorithm itself, each would round in its own way, and make another number of such calls.
    """
    if jax.process_count() == 1:
        return algorithm()
    result = None
    with failing_together():
        if is_leader():
            try:
                with _leading(subject):
                    result = algorithm()
            finally:
                _broadcast(None)
        else:
            _follow(subject)
    return _broadcast(result)


def _follow(subject: object) -> None:
    failures = []
    while call := _broadcast(None):
        name, arguments = call
        try:
            getattr(subject, name)(*arguments)
        except Exception as error:  # The leader's next message has to be received all the same.
            failures.append(error)
    if failures:
        raise failures[0]


@contextlib.contextmanager
def _leading(subject: object) -> Iterator[None]:
    token = _SUBJECT.set(subject)
    try:
        yield
    finally:
        _SUBJECT.reset(token)


def announced(method: Callable[..., Result]) -> Callable[..., Result]:
    """Marks a method that all processes must call together. Its arguments go by position."""

    @functools.wraps(method)
    def call(subject: object, *arguments: Any) -> Result:
        if _SUBJECT.get() is subject:
            _broadcast((method.__name__, arguments))
        with _leading(None):  # The others are inside this method too, and need no more messages.
            return method(subject, *arguments)

    return call


def require_agreement(facts: Mapping[str, Any]) -> None:
    """Refuse, in every process, unless all hold the same facts."""
    leader, *others = gather(facts)
    for index, theirs in enumerate(others, 1):
        for name in {**leader, **theirs}:
            if leader.get(name) != theirs.get(name):
                raise ValueError(
                    f"The processes disagree on {fact_name(name)}: process 0 has "
                    f"{leader.get(name)!r} and process {index} has {theirs.get(name)!r}. Give all "
                    "the same inputs."
                )


@contextlib.contextmanager
def failing_together() -> Iterator[None]:
    """Raise in every process if the block raises in one, so that none is left waiting."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for index, failure in enumerate(gather(None)):
        if failure is not None:
            raise RuntimeError(f"Process {index} failed. {failure}")


def as_leader(action: Callable[[], Any]) -> Any:
    """Act in the leading process alone. The others get ``None``, and share any failure."""
    with failing_together():
        return action() if is_leader() else None


def ask(question: Callable[[], Any]) -> Any:
    """The leading process's answer, in every process. It is anything that can be pickled."""
    answer = as_leader(question)
    return _broadcast(answer) if jax.process_count() > 1 else answer


def replicate(tree: Any, mesh: Mesh) -> Any:
    """Put host arrays, which are the same in every process, on every device."""
    sharding = NamedSharding(mesh, PartitionSpec())

    def place(leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, sharding, lambda _: array)

    return jax.tree.map(place, tree)


def to_host(array: jax.Array) -> np.ndarray:
    if array.is_fully_addressable or array.is_fully_replicated:
        return np.asarray(array)
    return multihost_utils.process_allgather(array, tiled=True)
