"""Deep-copying a model whose lambdas or hooks refer back to it.

`copy.deepcopy` does not copy functions, so one that closes over `self` would keep using the original model.
"""

from collections.abc import Callable, Iterator
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves


def detach_closures_(model: nn.Module, memo: dict[int, Any]) -> Callable[[], None]:
    """Clone each function that captures a part of `model`, and enter the clones in `memo`, for `copy.deepcopy`.

    Returns a function to call after the deep copy. It rebinds the clones' captured values to their copies.
    """
    attributes = [value for module in model.modules() for value in (module, *vars(module).values())]
    leaves = tree_leaves(attributes)
    functions = [leaf for leaf in leaves if isinstance(leaf, FunctionType) and list(_captured(leaf))]
    if not functions:
        return lambda: None
    owned = {id(value) for value in (*attributes, *leaves) if isinstance(value, nn.Module | Tensor | dict | list)}
    clones: list[FunctionType] = []

    def refers_to_model(value: Any, seen: frozenset[int]) -> bool:
        if not isinstance(value, FunctionType) or id(value) in memo or id(value) in seen:
            return id(value) in owned or id(value) in memo
        if not sum(refers_to_model(captured, seen | {id(value)}) for captured in _captured(value)):
            return False
        cells = tuple(CellType(*_contents(cell)) for cell in value.__closure__ or ())
        memo[id(value)] = clone = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
        clone.__kwdefaults__ = value.__kwdefaults__
        vars(clone).update(vars(value))
        clones.append(clone)
        return True

    for function in functions:
        refers_to_model(function, frozenset())

    def point_at_copy() -> None:
        for clone in clones:
            for cell in clone.__closure__ or ():
                for value in _contents(cell):
                    cell.cell_contents = memo.get(id(value), value)
            clone.__defaults__ = tuple(memo.get(id(value), value) for value in clone.__defaults__ or ())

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
