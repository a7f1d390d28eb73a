"""A foreign call that shares its tasks with XLA's own threads.

The calling thread takes tasks too, and never waits for a helper to wake. It therefore cannot be
held up by a busy pool. A helper may then start after the call has returned, so what they share is
on the heap, and the last to leave frees it.
"""

import ctypes
from collections.abc import Callable, Sequence

from ..ir import ADDRESS, I64, Builder, Pointer, Type, Value
from . import ffi

_TASKS, _TAKEN, _DONE, _MEMBERS, _OPERANDS = range(5)
"""The words of the memory that a team shares."""
_NO_MEMORY = ctypes.create_string_buffer(b"likelihood-engine found no memory for its threads")

Task = Callable[[Value, Sequence[Value]], None]
"""Writes the work of the task with that number, given the operands."""


def _libc(out: Builder, name: str) -> Value:
    function = getattr(ctypes.CDLL(None), name)
    return out.constant(ctypes.cast(function, ctypes.c_void_p).value, ADDRESS)


def _count(counter: Pointer, change: int) -> Value:
    """Add to a counter of the team's, and give what it was."""
    out = counter.address.out
    return out.let(Type(I64), f"atomicrmw add {counter.address.typed}, i64 {change} acq_rel")


def _take_tasks(team: Pointer, types: Sequence[Type], task: Task) -> None:
    out = team.address.out
    number = out.variable(Type(I64))

    def take() -> Value:
        number.store(_count(team + _TAKEN, 1))
        return number.load() < (team + _TASKS).load()

    with out.while_(take):
        operands = [(team + (_OPERANDS + i)).to(x.dtype).load() for i, x in enumerate(types)]
        task(number.load(), operands)
        _count(team + _DONE, 1)


def _leave(team: Pointer) -> None:
    out = team.address.out
    with out.when(_count(team + _MEMBERS, -1).eq(1)):
        out.call(None, _libc(out, "free"), team.address)


def share(out: Builder, threads: Value, tasks: Value, operands: list[Value], task: Task) -> str:
    """Have a handler run the tasks on up to that many threads. Returns the helpers' function."""
    types, size = [x.type for x in operands], out.constant(8 * (_OPERANDS + len(operands)), I64)
    team = Pointer(out.call(Type(ADDRESS), _libc(out, "malloc"), size), Type(I64))
    with out.when(team.address.eq(0)):
        ffi.fail(out, out.constant(ctypes.addressof(_NO_MEMORY), ADDRESS))
    for place, value in {_TASKS: tasks, _TAKEN: 0, _DONE: 0, _MEMBERS: threads}.items():
        (team + place).store(value)
    for place, value in enumerate(operands, _OPERANDS):
        (team + place).to(value.dtype).store(value)
    with out.loop(threads, start=1):
        is_scheduled = ffi.schedule(out, Value(out, Type(ADDRESS), "@helper"), team.address)
        with out.when(~is_scheduled):
            _count(team + _MEMBERS, -1)
    _take_tasks(team, types, task)
    with out.while_(lambda: _count(team + _DONE, 0) < tasks):
        out.call(None, _libc(out, "sched_yield"))
    _leave(team)

    helper = Builder()
    team = Pointer(Value(helper, Type(ADDRESS), "%team"), Type(I64))
    _take_tasks(team, types, task)
    _leave(team)
    return helper.text("internal void @helper(ptr %team)")
