"""The host memory from which the CUDA driver copies launches' parameters."""

import ctypes
import struct
from array import array
from collections.abc import Sequence

from regionops.runtime.cuda.compiler import HIDDEN_POINTERS
from regionops.runtime.cuda.recipe import Buffer, Launch, RowCount

_CELL_BYTES = 8
_FORMATS = {"int32": "i4x", "int64": "q", "float32": "f4x", "float64": "d"}


class Parameters:
    """Each number and each distinct pointer has a cell. A launch's *table* holds the addresses of its cells."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        most = 1 + sum([len(launch.parameters) for launch in launches])
        self._numbers, self._pointers = array("Q", bytes(most * _CELL_BYTES)), array("Q", bytes(most * _CELL_BYTES))
        first_number, first_pointer = self._numbers.buffer_info()[0], self._pointers.buffer_info()[0]
        formats: list[str] = ["=q"]
        numbers: list[float] = [0]  # for the hidden pointers
        targets: dict[tuple[int, int], int] = {}
        places, starts = array("Q"), []
        for launch in launches:
            starts.append(len(places))
            for parameter in launch.parameters:
                if isinstance(parameter, (Buffer, RowCount)):
                    cell = targets.setdefault((parameter.slot, parameter.start), len(targets))
                    places.append(first_pointer + cell * _CELL_BYTES)
                    continue
                dtype, value = (
                    ("int32", parameter) if isinstance(parameter, int) else (parameter.dtype, parameter.value)
                )
                places.append(first_number + len(numbers) * _CELL_BYTES)
                formats.append(_FORMATS[dtype])
                # `struct` would refuse a float that rounds to infinity.
                numbers.append(ctypes.c_float(value).value if dtype == "float32" else value)
            places.extend([first_number] * HIDDEN_POINTERS)
        try:
            struct.pack_into("".join(formats), self._numbers, 0, *numbers)
        except struct.error as error:
            raise ValueError("regionops: this call is too large for the GPU kernels, which count in int32") from error
        self._targets, self._places = list(targets), places
        self._pack_pointers = struct.Struct(f"{len(targets)}Q").pack_into
        self.tables = [ctypes.c_void_p(places.buffer_info()[0] + start * _CELL_BYTES) for start in starts]

    def point_at(self, addresses: Sequence[int]) -> None:
        """Take the address of each slot's array, and then any row count. A kernel reads the low half of that."""
        self._pack_pointers(self._pointers, 0, *[addresses[slot] + start for slot, start in self._targets])
