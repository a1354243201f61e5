"""How work reaches a backend: a shard at a time for vlmx's own, and through `Backend.answer` for any other."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from vlmx.core.concurrency import at_once
from vlmx.core.errors import ItemError, VideoError
from vlmx.core.protocols import Backend
from vlmx.core.records import Clip, Item, Outcome, Prompt, Query, View


@dataclass(eq=False)
class Cell:
    """One set of settings, as an open backend. A single run is a sweep of one cell."""

    backend: Backend
    prompt: Callable[[Item, View], Prompt]
    concurrent_clips: int = 1
    turns: threading.Semaphore | None = None
    """Bounds the calls to `Backend.answer`, where several cells put work to one backend."""
    is_running: bool = field(default=True, init=False)
    """False once it has stopped or failed. The other cells go on."""


@dataclass(frozen=True, eq=False)
class Task:
    """One cell's questions on one clip, without their gold answers."""

    cell: Cell
    clip: Clip
    items: tuple[Item, ...]


Chunk = Sequence[Sequence[Task]]
"""Tasks by clip. Nothing of a chunk is answered until the reader asks for more than the chunk before."""

Result = tuple[Task, Outcome | Exception]
"""An exception fails those of the task's items that have no outcome yet."""


class BatchBackend(Backend):
    """A backend that sees the work ahead, so that it can put several clips or cells together."""

    @abstractmethod
    def answer_all(self, chunks: Sequence[Chunk]) -> Generator[Result, None, None]: ...

    def answer(self, clip: Clip, queries: Sequence[Query]) -> Iterator[Outcome]:
        task = Task(Cell(self, prompter(queries)), clip, items_of(clip, queries))
        for _, result in self.answer_all([[[task]]]):
            if isinstance(result, Exception):
                raise result
            yield result


def item_failure(item: Item, error: Exception, prompt: Prompt | None = None) -> Outcome | Exception:
    """An `ItemError` is its item's alone, unless it is the video's. Anything else is left to fail the task."""
    if isinstance(error, ItemError) and not isinstance(error, VideoError):
        return Outcome(item_id=item.item_id, error=str(error), prompt=prompt)
    return error


def prompter(queries: Sequence[Query]) -> Callable[[Item, View], Prompt]:
    by_id = {query.item_id: query for query in queries}
    return lambda item, view: by_id[item.item_id].prompt(view)


def items_of(clip: Clip, queries: Sequence[Query]) -> tuple[Item, ...]:
    return tuple(Item(item_id=q.item_id, clip=clip, question=q.question, options=q.options) for q in queries)


def takes_batches(backend: Backend) -> bool:
    """A subclass with an `answer` of its own must be asked through it."""
    return getattr(backend.answer, "__func__", None) is BatchBackend.answer


def answers(backend: Backend, chunks: Sequence[Chunk]) -> Generator[Result, None, None]:
    """`backend` is any of the cells', which must share a model."""
    if isinstance(backend, BatchBackend) and takes_batches(backend):
        return backend.answer_all(chunks)
    return _clip_by_clip([[task for tasks in chunk for task in tasks] for chunk in chunks])


def _clip_by_clip(chunks: Sequence[Sequence[Task]]) -> Generator[Result, None, None]:
    tasks, number = [task for chunk in chunks for task in chunk], 0
    for chunk in filter(None, chunks):
        if (threads := chunk[0].cell.concurrent_clips) > 1:
            yield from at_once(map(_ask, chunk), threads)
            continue
        for task in chunk:
            for soon in tasks[number : number + 2]:
                soon.cell.backend.prefetch(soon.clip)
            number += 1
            yield from _ask(task)


def _ask(task: Task) -> Iterator[Result]:
    cell, waiting = task.cell, {item.item_id for item in task.items}
    queries = [Query(item.item_id, item.question, item.options, partial(cell.prompt, item)) for item in task.items]
    try:
        with cell.turns or threading.Semaphore():
            for outcome in cell.backend.answer(task.clip, queries) if cell.is_running else ():
                if outcome.item_id not in waiting or (outcome.prediction is None) == (outcome.error is None):
                    raise ItemError(f"The backend's outcome for {outcome.item_id} is repeated, unasked for or empty.")
                waiting.remove(outcome.item_id)
                yield task, outcome
        if waiting:
            raise ItemError("The backend gave no answer.")
    except Exception as error:  # one odd clip must not end a week-long run
        yield task, error
