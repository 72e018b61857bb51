"""Between the named tuples that operators see and the flat lists of arrays that frameworks pass around."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, get_args, get_origin

from regionops.runtime.spec import Spec

Named = TypeVar("Named", bound=tuple[Any, ...])


class Fields(Generic[Named]):
    """The layout of a primitive's inputs or outputs: a named tuple, generic in the type `T` of its arrays.

    A field of type `T` is an array, and `tuple[T, ...]` has one for each level of a pyramid. The last input may be
    a `Spec` or `tuple[Spec, ...]`, for an array whose shape is needed but not its values.
    """

    def __init__(self, kind: type[Named]) -> None:
        self._kind: Any = get_origin(kind) or kind
        self.names = tuple(self._kind.__annotations__)
        types = [*self._kind.__annotations__.values()]
        self.is_list = tuple(get_origin(each) is tuple for each in types)
        self.has_lists = any(self.is_list)
        self.ends_in_specs = Spec in (types[-1], *get_args(types[-1]))
        self.pack_eagerly: Callable[[Sequence[Any]], Named] = (
            self.pack if self.has_lists else partial(tuple.__new__, self._kind)
        )
        """`pack` in a third of the time, for code that `torch.compile` never traces."""

    def flatten(self, named: Named) -> Sequence[Any]:
        if not self.has_lists:
            return named
        flat: list[Any] = []
        for field, is_list in zip(named, self.is_list, strict=True):
            flat.extend(field if is_list else [field])
        return flat

    def split(self, named: Named) -> tuple[Sequence[Any], tuple[Spec, ...]]:
        """The arrays, and apart from them the specs."""
        flat = self.flatten(named)
        if not self.ends_in_specs:
            return flat, ()
        count = len(named[-1]) if self.is_list[-1] else 1
        return flat[:-count], tuple(flat[-count:])

    def pack(self, flat: Sequence[Any]) -> Named:
        """The reverse of `flatten`."""
        named: Named = self._kind(*(self.group(flat) if self.has_lists else flat))
        return named

    def group(self, flat: Sequence[Any]) -> list[Any]:
        """A value for each field. All lists have the same length."""
        levels, fields, start = self._levels(len(flat)), [], 0
        for is_list in self.is_list:
            fields.append(tuple(flat[start : start + levels]) if is_list else flat[start])
            start += levels if is_list else 1
        return fields

    def flat_names(self, count: int) -> Sequence[str]:
        """What errors call each of `count` flat values."""
        levels = self._levels(count)
        names: list[str] = []
        for name, is_list in zip(self.names, self.is_list, strict=True):
            names += level_names(name, levels) if is_list else [name]
        return names

    def _levels(self, count: int) -> int:
        lists = sum(self.is_list)  # older releases of `torch.compile` cannot trace `count`
        return (count - len(self.is_list) + lists) // max(lists, 1)


def level_names(name: str, levels: int) -> list[str]:
    return [name] if levels == 1 else [f"{name}[{level}]" for level in range(levels)]
