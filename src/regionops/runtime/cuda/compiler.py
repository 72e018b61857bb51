"""Getting a launch's binary: from memory, from the disk, or by compiling it.

The kernels that a call launches are compiled in parallel, on threads, and meanwhile those of its backward pass get a
head start. Those that the same call would launch at other sizes follow one by one in the background, so that neither
this call nor a later one waits for them.
"""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

from regionops.runtime import cache, notice
from regionops.runtime.cpu import threads
from regionops.runtime.cuda.lowering import Binary, KernelError, Lowering
from regionops.runtime.cuda.recipe import Launch
from regionops.runtime.loading import compile_lock, sigint_blocked

_compilations: dict[object, "_Compilation"] = {}
"""By variant. One that has failed stays, so that no call spends seconds on trying again."""

_frontend_lock = threading.Lock()
_held_during_fork = contextlib.ExitStack()

Upcoming = Callable[[int], Sequence[Launch]]
"""From a compute capability to the launches that the caller expects next."""


def build(
    launches: Sequence[Launch], capability: int, later: Iterable[Launch] = (), upcoming: Upcoming | None = None
) -> list[Binary]:
    """The launches' kernels for a GPU of this compute capability, such as 90. Those of `later` follow meanwhile.

    If any has to be compiled, and there are cores to spare, the `upcoming` ones are started first.
    """
    needed, deferred = (_find_all(group, capability) for group in (launches, later))
    if _pending(needed + deferred):
        with compile_lock(), notice.compiling():
            if upcoming and _pending(needed) and threads.default_count() > 1:
                for compilation in _pending(_find_all(upcoming(capability), capability)):
                    compilation.start()
                    _finish_in_background([compilation])
            _compile(_pending(needed), _pending(deferred))
    return [each.result() for each in needed]


class _Compilation:
    """One variant of a kernel."""

    def __init__(self, launch: Launch, capability: int) -> None:
        import triton

        self._launch, self._capability, self._version = launch, capability, triton.__version__
        self.name = launch.kernel.__name__
        self._entry = launch.kernel.__module__, self.name, repr((_variant(launch, capability), self._version))
        payload = cache.load(*self._entry)
        self.binary: Binary | None = pickle.loads(payload) if payload else None
        self._failure: str | None = None
        self._lowering: Lowering | None = None
        self.lock = threading.Lock()

    @property
    def is_pending(self) -> bool:
        return self.binary is None and self._failure is None

    def start(self) -> None:
        """Run the frontend, which is not safe in several threads at once."""
        with _frontend_lock, self._keeping_failure():
            if self._lowering is None and self.is_pending:
                notice.compilations.info("compiling %s for the GPU", self.name)
                self._lowering = Lowering(self._launch, self._capability)

    def finish(self) -> None:
        """Run the other stages, or wait for the thread that is running them."""
        with self.lock, self._keeping_failure():
            if self._lowering is None:
                return
            try:
                with sigint_blocked():  # Ctrl-C would kill the assembler, and so count as a failure
                    binary = self._lowering.finish()
                cache.save(*self._entry, pickle.dumps(binary))
                self.binary = binary
            finally:
                self._lowering = None

    def result(self) -> Binary:
        if self.binary is None:
            raise KernelError(self._failure)
        return self.binary

    @contextlib.contextmanager
    def _keeping_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2] or type(error).__name__  # Triton's cause comes last
            self._failure = f"Triton {self._version} cannot compile {self.name} for sm_{self._capability}: {reason}"


def _find_all(launches: Iterable[Launch], capability: int) -> list[_Compilation]:
    def find(launch: Launch) -> _Compilation:
        variant = _variant(launch, capability)
        return _compilations.get(variant) or _compilations.setdefault(variant, _Compilation(launch, capability))

    return [*map(find, launches)]


def _pending(compilations: Iterable[_Compilation]) -> list[_Compilation]:
    return [each for each in dict.fromkeys(compilations) if each.is_pending]


def _compile(needed: list[_Compilation], deferred: list[_Compilation]) -> None:
    """A job for each needed kernel, and a last one that runs the frontend for all the deferred ones."""

    def work(ranges: threads.JobRanges) -> None:
        for first, stop in ranges:
            for compilation in needed[first:stop]:
                compilation.start()
                compilation.finish()
            for compilation in deferred if stop > len(needed) else ():
                compilation.start()

    threads.parallel_for(work, len(needed) + 1, threads.default_count())
    if deferred := _pending(deferred):
        _finish_in_background(deferred)


def _finish_in_background(compilations: list[_Compilation]) -> None:
    """The program's end waits for the kernel at hand, since LLVM would crash if it were torn down meanwhile."""

    def work() -> None:
        for compilation in compilations:
            if threading.main_thread().is_alive():
                compilation.finish()

    with contextlib.suppress(RuntimeError):  # no thread can start, so the call that needs a kernel will finish it
        threading.Thread(target=work, name="regionops-compiler", daemon=False).start()


def _variant(launch: Launch, capability: int) -> tuple[object, ...]:
    settings = launch.num_warps, launch.enable_fp_fusion, launch.max_registers
    return launch.kernel.__module__, launch.kernel.__name__, *settings, capability, launch.forms


def _pause() -> None:
    """A forked child would inherit LLVM's locks, so a fork waits for the kernels at hand, and lets no other begin."""
    _held_during_fork.enter_context(compile_lock())
    for compilation in reversed(_pending([*_compilations.values()])):
        _held_during_fork.enter_context(compilation.lock)


def _resume() -> None:
    _held_during_fork.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_pause, after_in_parent=_resume, after_in_child=_resume)
