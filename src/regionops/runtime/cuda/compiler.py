"""Getting a launch's binary: from memory, from the disk, or by compiling it.

The kernels that a call launches are compiled in parallel, on threads. Those that the same call would launch at other
sizes are compiled one by one in the background, so that neither this call nor a later one waits for them.
"""

import contextlib
import os
import pickle
import threading
from collections.abc import Iterable, Iterator, Sequence

from regionops.runtime import cache, notice
from regionops.runtime.cpu import threads
from regionops.runtime.cuda.lowering import Binary, KernelError, Lowering
from regionops.runtime.cuda.recipe import Launch
from regionops.runtime.loading import compile_lock, sigint_blocked

_compilations: dict[object, "_Compilation"] = {}
"""By variant. One that has failed stays, so that no call spends seconds on trying again."""

_frontend_lock = threading.Lock()
_background_lock = threading.Lock()


def build(launches: Sequence[Launch], capability: int, later: Iterable[Launch] = ()) -> list[Binary]:
    """The launches' kernels for a GPU of this compute capability, such as 90. Those of `later` follow meanwhile."""
    needed, deferred = ([_find(launch, capability) for launch in group] for group in (launches, later))
    if any(each.is_pending for each in needed + deferred):
        with compile_lock():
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
        self._lock = threading.Lock()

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
        with self._lock, self._keeping_failure():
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


def _find(launch: Launch, capability: int) -> _Compilation:
    variant = _variant(launch, capability)
    return _compilations.get(variant) or _compilations.setdefault(variant, _Compilation(launch, capability))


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

    with notice.compiling():
        threads.parallel_for(work, len(needed) + 1, threads.default_count())
    if deferred := _pending(deferred):
        with contextlib.suppress(RuntimeError):  # no thread can start, so the call that needs one will finish it
            threading.Thread(None, _finish_in_background, "regionops-compiler", (deferred,), daemon=False).start()


def _finish_in_background(compilations: list[_Compilation]) -> None:
    """A fork or the program's end waits for the kernel at hand. LLVM would survive neither."""
    for compilation in compilations:
        with _background_lock:
            if threading.main_thread().is_alive():
                compilation.finish()


def _variant(launch: Launch, capability: int) -> tuple[object, ...]:
    settings = launch.num_warps, launch.enable_fp_fusion, launch.max_registers
    return launch.kernel.__module__, launch.kernel.__name__, *settings, capability, launch.forms


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_background_lock.acquire,
        after_in_parent=_background_lock.release,
        after_in_child=_background_lock.release,
    )
