"""Step times, interleaved: each way of running a workload has a process, and they take turns.

Each process trains once, from the first step to the last, so a check thins its snapshots as it
would for a user. Times are means over all the steps, so those with a snapshot count in full.
"""

from __future__ import annotations

import ctypes
import multiprocessing
import platform
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import jupyter_gradscope

from .table import Options, Row

#: Runs this many steps, and calls back after each.
Train = Callable[[int, Callable[[], None]], None]


class Target(NamedTuple):
    """`way` may take at most `limit` times as long as `against`."""

    way: str
    against: str
    limit: float | None


@dataclass(frozen=True)
class Workload:
    name: str
    #: `module.function` in this package: it takes the device, builds a model and returns `Train`.
    #: The module's `own_check` is the framework's, and its `wait` waits for the device.
    builder: str
    targets: Sequence[Target]
    #: Steps in one turn.
    turn: int
    #: Turns that are reported apart, for tracing, compiling and the first, dense snapshots.
    warm_up: int
    timed: int

    @property
    def module(self) -> str:
        return self.builder.partition(".")[0]


def one_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def clock_for(options: Options) -> Callable[[], float]:
    return time.process_time if options.cpu_time else time.perf_counter


def measure(workloads: Sequence[Workload], options: Options) -> Iterator[Row]:
    """The workloads are of one framework, so that its processes can be used again."""
    with ExitStack() as stack:
        processes: dict[str, ProcessPoolExecutor] = {}
        for workload in workloads:
            targets = [t for t in workload.targets if options.wants(f"{workload.name}-{t.way}")]
            if not targets:
                continue
            if options.quick:
                workload = replace(workload, timed=workload.timed // 4)
            ways = {way for target in targets for way in ("plain", target.way, target.against)}
            for way in ways - processes.keys():
                processes[way] = stack.enter_context(one_process())
            times = _interleave(workload, {way: processes[way] for way in sorted(ways)}, options)
            yield from (_row(workload, target, times) for target in targets)


def _row(workload: Workload, target: Target, times: Mapping[str, list[float]]) -> Row:
    def mean(way: str, turns: slice = slice(workload.warm_up, None)) -> float:
        return sum(times[way][turns]) / len(times[way][turns]) / workload.turn

    way, against, early = target.way, target.against, slice(workload.warm_up)
    first, last = (n * workload.turn for n in (workload.warm_up, len(times[way])))
    ratios = "".join(
        f", {each} {mean(each) / mean('plain'):.2f}×" for each in (against, way) if each != "plain"
    )
    extra = sum(times[way][early]) - sum(times[against][early])  # most of it is compilation
    detail = (
        f"steps {first}-{last}: plain {mean('plain') * 1e3:.3g} ms{ratios}; "
        f"before them {mean(way, early) / mean(against, early):.2f}× {against}, {extra:+.1f} s"
    )
    ratio = mean(way) / mean(against)
    return Row(f"{workload.name}-{way}", ratio, target.limit, f"× {against}", detail)


@dataclass
class _Runner:
    line: Connection
    job: Future[None]
    times: list[float] = field(default_factory=list)

    def answer(self) -> Any:
        while not self.line.poll(1):
            if self.job.done():
                self.job.result()
                raise RuntimeError("The workload ended before its last step.")
        return self.line.recv()


def _interleave(
    workload: Workload, processes: Mapping[str, ProcessPoolExecutor], options: Options
) -> dict[str, list[float]]:
    runners = {}
    with ExitStack() as lines:  # closing them frees the other processes where one has failed
        for way, process in processes.items():
            ours, theirs = multiprocessing.Pipe()
            lines.enter_context(ours)
            runners[way] = _Runner(ours, process.submit(_run, workload, way, options, theirs))
        order = list(runners.values())
        for runner in order:
            runner.answer()
        for _ in range(workload.warm_up + workload.timed):
            for runner in order:
                runner.line.send(None)
                runner.times.append(runner.answer())
            order.append(order.pop(0))
        for runner in order:
            runner.line.send(None)
            runner.job.result()
    return {way: runner.times for way, runner in runners.items()}


def _run(workload: Workload, way: str, options: Options, line: Connection) -> None:
    warnings.simplefilter("error", jupyter_gradscope.CaptureWarning)
    _keep_freed_memory()
    module = import_module(f"{__package__}.{workload.module}")
    train = getattr(module, workload.builder.partition(".")[2])(options.device)
    clock, count, start = clock_for(options), 0, 0.0

    def hand_over(answer: float | None) -> None:
        nonlocal start
        line.send(answer)
        line.recv()
        start = clock()

    def after_step() -> None:
        nonlocal count
        count += 1
        if count % workload.turn == 0:
            module.wait()
            hand_over(clock() - start)

    hand_over(None)
    with guard(way, module) as report:
        train(workload.turn * (workload.warm_up + workload.timed), after_step)
    if way in ("check", "watch") and not report.ok:
        raise RuntimeError(f"{workload.name} is meant to be healthy:\n{report}")


def _keep_freed_memory() -> None:
    """By chance of layout, glibc gives a process's heap back after each step or does not.

    The page faults that follow cost up to a third of a CNN's step, with a guard or without.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, libc = -1, -3, ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_threshold, 2**25)


def guard(way: str, module: Any) -> AbstractContextManager[Any]:
    if way in ("check", "watch"):
        return getattr(jupyter_gradscope, way)()
    return nullcontext() if way == "plain" else module.own_check()
