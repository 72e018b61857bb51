"""Getting a launch's binary: from memory, from the disk, or by compiling it.

Triton's frontend is Python, and runs in the calling thread, for one kernel after another. The later stages take most of
the time, and run side by side in the background. A call waits only for those of the kernels that it launches.
"""

import contextlib
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence

from regionops.runtime import background, cache, notice
from regionops.runtime.cpu import threads
from regionops.runtime.cuda.lowering import Binary, KernelError, Lowering, compiler_settings
from regionops.runtime.cuda.recipe import Launch
from regionops.runtime.loading import compile_lock, sigint_blocked

BackwardLaunches = Callable[[int], Sequence[Launch]]
"""Lists the launches of a call's backward pass, for a compute capability."""

_compilations: dict[object, "_Compilation"] = {}
"""By variant. One that has failed stays, so that no call spends seconds on trying again."""


def build(
    launches: Sequence[Launch],
    capability: int,
    other_sizes: Iterable[Launch] = (),
    backward: BackwardLaunches | None = None,
) -> list[Binary]:
    """The launches' kernels for a GPU of this compute capability, such as 90.

    Those that the call would launch at `other_sizes` are begun too. If the call has to compile, and there are cores to
    spare, so are those of its `backward` pass. They come first, since they take longest.
    """
    needed, others = _find_all(launches, capability), _find_all(other_sizes, capability)
    if _pending(needed + others):
        with compile_lock(), notice.compiling():
            ahead = needed if threads.default_count() > 1 else []
            if backward and _pending(ahead):
                ahead = _find_all(backward(capability), capability) + ahead
            for compilation in _pending(ahead + others):
                compilation.begin()
            for compilation in reversed(_pending(needed)):  # the background works from the other end
                compilation.finish()
    return [compilation.result() for compilation in needed]


class _Compilation:
    """One variant of a kernel. Unless the disk has it, it is pending until it has a binary or has failed."""

    def __init__(self, launch: Launch, capability: int) -> None:
        import triton

        self._launch, self._capability, self._version = launch, capability, triton.__version__
        self.name = launch.kernel.__name__
        key = _variant(launch, capability), self._version, *compiler_settings()
        self._entry = launch.kernel.__module__, self.name, repr(key)
        payload = cache.load(*self._entry)
        self.binary: Binary | None = pickle.loads(payload) if payload else None
        self._error: Exception | None = None
        self._lowering: Lowering | None = None  # from the end of the frontend to the end of the last stage
        self._lock = threading.Lock()  # held while the later stages run

    @property
    def is_pending(self) -> bool:
        return self.binary is None and self._error is None

    def begin(self) -> None:
        """Run the frontend, and leave the rest to the background. After a failure here, `finish` tries again."""
        if self._lowering is None and self.is_pending:
            with contextlib.suppress(Exception):
                self._run_frontend()
                background.submit(self._continue_in_background)

    def finish(self) -> None:
        """Wait for the background if it is at work on this kernel, and do whatever is left."""
        with self._lock:
            try:
                if self._lowering is None and self.is_pending:
                    self._run_frontend()
                self._run_later_stages()
            except Exception as error:
                self._error = error

    def result(self) -> Binary:
        if self.binary is not None:
            return self.binary
        cause: BaseException | None = self._error
        while cause and cause.__cause__:  # the frontend wraps an error once for each function that it was in
            cause = cause.__cause__
        # Triton gives the reason last, but for a command that repeats the assembler's failure.
        reason = str(cause).partition("Repro command")[0].strip().rpartition("\n")[2] or repr(cause)
        message = f"Triton {self._version} cannot compile {self.name} for sm_{self._capability}: {reason}"
        raise KernelError(message) from self._error

    def _continue_in_background(self) -> None:
        with self._lock, contextlib.suppress(Exception):
            self._run_later_stages()

    def _run_frontend(self) -> None:
        notice.logger.info("compiling %s for the GPU", self.name)
        self._lowering = Lowering(self._launch, self._capability)

    def _run_later_stages(self) -> None:
        if self._lowering is None:
            return
        try:
            with sigint_blocked():  # Ctrl-C would kill the assembler, and so count as a failure
                binary = self._lowering.finish()
            cache.save(*self._entry, pickle.dumps(binary))
            self.binary = binary
        finally:
            self._lowering = None


def _find_all(launches: Iterable[Launch], capability: int) -> list[_Compilation]:
    def find(launch: Launch) -> _Compilation:
        variant = _variant(launch, capability)
        return _compilations.get(variant) or _compilations.setdefault(variant, _Compilation(launch, capability))

    return [*map(find, launches)]


def _pending(compilations: Iterable[_Compilation]) -> list[_Compilation]:
    return [compilation for compilation in dict.fromkeys(compilations) if compilation.is_pending]


def _variant(launch: Launch, capability: int) -> tuple[object, ...]:
    settings = launch.num_warps, launch.enable_fp_fusion, launch.max_registers
    return launch.kernel.__module__, launch.kernel.__name__, *settings, capability, launch.forms
