"""Reading a DLPack capsule without taking it over."""

import ctypes

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def address_in(capsule: object) -> int:
    """The address of the array's data, which is the first field of a DLPack tensor."""
    return ctypes.c_size_t.from_address(_capsule_pointer(capsule, b"dltensor")).value
