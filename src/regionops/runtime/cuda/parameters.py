"""The host memory from which the CUDA driver copies launches' parameters."""

import ctypes
import struct
from array import array
from collections.abc import Sequence

from regionops.runtime.cuda import versions
from regionops.runtime.cuda.recipe import Buffer, Launch, RowCount

_WORD_BYTES = 8
_FORMATS = {"int32": "i4x", "int64": "q", "float32": "f4x", "float64": "d"}


class Parameters:
    """Each number and each distinct pointer has an 8-byte word, and only the pointers' words change between calls.

    A launch's *table* is the driver's `kernelParams`: the addresses of its parameters' words.
    """

    def __init__(self, launches: Sequence[Launch]) -> None:
        size = (1 + sum([len(launch.parameters) for launch in launches])) * _WORD_BYTES
        self._numbers, self._pointers = array("Q", bytes(size)), array("Q", bytes(size))
        first_number, first_pointer = self._numbers.buffer_info()[0], self._pointers.buffer_info()[0]
        formats: list[str] = ["=q"]
        numbers: list[float] = [0]  # for the hidden pointers
        targets: dict[tuple[int, int], int] = {}
        entries, starts = array("Q"), []
        for launch in launches:
            starts.append(len(entries))
            for parameter in launch.parameters:
                if isinstance(parameter, (Buffer, RowCount)):
                    word = targets.setdefault((parameter.slot, parameter.start), len(targets))
                    entries.append(first_pointer + word * _WORD_BYTES)
                    continue
                dtype, value = (
                    ("int32", parameter) if isinstance(parameter, int) else (parameter.dtype, parameter.value)
                )
                entries.append(first_number + len(numbers) * _WORD_BYTES)
                formats.append(_FORMATS[dtype])
                # `struct` would refuse a float that rounds to infinity.
                numbers.append(ctypes.c_float(value).value if dtype == "float32" else value)
            entries.extend([first_number] * versions.hidden_pointers())
        try:
            struct.pack_into("".join(formats), self._numbers, 0, *numbers)
        except struct.error as error:
            raise ValueError("regionops: this call is too large for the GPU kernels, which count in int32") from error
        self._targets, self._entries = list(targets), entries
        self._pack_pointers = struct.Struct(f"{len(targets)}Q").pack_into
        self.tables = [ctypes.c_void_p(entries.buffer_info()[0] + start * _WORD_BYTES) for start in starts]

    def point_at(self, addresses: Sequence[int]) -> None:
        """Take the address of each slot's array, and then any row count, which a kernel reads as its low 32 bits."""
        self._pack_pointers(self._pointers, 0, *[addresses[slot] + start for slot, start in self._targets])
