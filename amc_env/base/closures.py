"""`deepcopy` shares functions, so a lambda or hook that closes over `self` would go on using the original."""

from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def detach_closures_(model: nn.Module, memo: dict[int, Any]) -> Callable[[], None]:
    """Put a twin of each function that refers into `model` in the `memo` of a deep copy.

    What is returned points the twins at the copy, once that is made.
    """
    held = [value for module in model.modules() for value in (module, *vars(module).values())]
    leaves = tree_leaves(held)
    owned = {id(value) for value in (*held, *leaves) if isinstance(value, nn.Module | Tensor | dict | list)}
    twins: list[FunctionType] = []

    def refers(value: Any, seen: frozenset[int]) -> bool:
        if not isinstance(value, FunctionType) or id(value) in memo or id(value) in seen:
            return id(value) in owned or id(value) in memo
        if not sum(refers(captured, seen | {id(value)}) for captured in _captured(value)):
            return False
        cells = tuple(CellType(*_contents(cell)) for cell in value.__closure__ or ())
        memo[id(value)] = twin = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        twin.__kwdefaults__ = value.__kwdefaults__
        vars(twin).update(vars(value))
        twins.append(twin)
        return True

    for leaf in leaves:
        refers(leaf, frozenset())

    def point_at_copy() -> None:
        for twin in twins:
            for cell in twin.__closure__ or ():
                for value in _contents(cell):
                    cell.cell_contents = memo.get(id(value), value)
            twin.__defaults__ = tuple(memo.get(id(value), value) for value in twin.__defaults__ or ())

    return point_at_copy


def _captured(function: FunctionType) -> Iterator[Any]:
    yield from function.__defaults__ or ()
    for cell in function.__closure__ or ():
        yield from _contents(cell)


def _contents(cell: CellType) -> tuple[Any, ...]:
    try:
        return (cell.cell_contents,)
    except ValueError:  # a name that was never bound
        return ()
