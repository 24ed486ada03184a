"""Finds the `CallFormat` of a batch: `forward`'s signature gives the candidates, and running the network decides."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from amc_env.base.outputs import output_tensors
from amc_env.base.reads import TensorReads
from amc_env.data.batch import Batch
from amc_env.data.call_format import CallFormat, class_indices, elements_of, is_target_name
from amc_env.data.padding import is_length_name
from amc_env.data.sizes import by_size
from amc_env.errors import InputError

IMAGE_CHANNELS = (1, 3, 4)


class Matcher:
    """`model` must be a working copy. Without one, the format follows from the batch alone."""

    def __init__(self, model: nn.Module | None) -> None:
        self._model = model
        parameters = list(inspect.signature(model.forward).parameters.values()) if model else []
        kinds = {parameter.kind for parameter in parameters}
        self._positional = [p for p in parameters if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        self._min_inputs = max(sum(p.default is p.empty for p in self._positional), 1)
        self._named = [p for p in parameters if p.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)]
        self._takes_more, self._takes_keywords = Parameter.VAR_POSITIONAL in kinds, Parameter.VAR_KEYWORD in kinds
        self._base = CallFormat(names=tuple(p.name for p in self._positional), is_plain=model is None)

    def match(self, item: Any, count: int | None = None) -> tuple[CallFormat, bool]:
        """The format of `item`, and whether the network runs on it. If it runs on none, the likeliest format.

        `count` is the number of samples in `item`, if that is known.
        """
        elements = elements_of(item)
        candidates = list(self._candidates(elements, isinstance(item, tuple | list), count))
        for formats in candidates if self._model else ():
            working = [found for each in formats if (found := self._tried(each, item))]
            if working:
                return self._choose(working), True
        return candidates[0][0], self._model is None

    def likeliest(self, item: Any) -> Batch | None:
        """`item` in its likeliest format, without running the network. None if it cannot be a batch."""
        with contextlib.suppress(InputError):
            return next(self._candidates(elements_of(item), isinstance(item, tuple | list), None))[-1](item)
        return None

    def _candidates(self, elements: list[Any], is_sequence: bool, count: int | None) -> Iterator[list[CallFormat]]:
        """Lists of formats that differ only in the number of inputs, from the likeliest list to the least likely."""
        head, base = elements[0], self._base
        if self._is_listed(*((head, elements[1:]) if isinstance(head, tuple | list) else (elements, [])), count):
            yield [replace(base, first="listed")]
        if isinstance(head, dict):
            for each in self._mapping_formats(head):
                counts = [1] if each.first == "keywords" else self._input_counts(elements)
                yield [replace(each, inputs=inputs) for inputs in counts]
        elif isinstance(head, tuple | list):
            yield from ([replace(base, first="unpacked")], [base])
        else:
            yield [replace(base, inputs=inputs) for inputs in self._input_counts(elements)]
        if is_sequence:
            yield [replace(base, first="whole")]

    def _is_listed(self, head: Sequence[Any], others: Sequence[Any], count: int | None) -> bool:
        """Whether `head` has a tensor for each sample, and is not several inputs that each have all the samples."""
        if not self._model or not head or not all(isinstance(x, Tensor) and x.ndim == head[0].ndim > 0 for x in head):
            return False
        counts = {
            count,
            *(
                len(other)
                for other in others
                if isinstance(other, tuple | list) or (isinstance(other, Tensor) and other.ndim)
            ),
        }
        if len(head) in counts and {len(x) for x in head} != {len(head)}:
            return True
        are_images = all(x.ndim == 3 and len(x) in IMAGE_CHANNELS for x in head) and self._base.names[:1] == ("images",)
        return are_images or any(
            isinstance(other, tuple | list) and len(other) == len(head) and isinstance(other[0], dict)
            for other in others
        )

    def _mapping_formats(self, head: dict[str, Any]) -> Iterator[CallFormat]:
        required = {p.name for p in self._named if p.default is p.empty and not p.name.startswith("label")}
        allowed = [key for key in head if key in required or not is_target_name(str(key))]
        tensors = [key for key in allowed if output_tensors(head[key])]
        named = tuple(p.name for p in self._named if p.name in allowed)
        # `forward` may pass unnamed keywords on. Those with one value for each sample are rather ids or weights.
        extra = [key for key in tensors if key not in named and getattr(head[key], "ndim", 2) > 1]
        if self._takes_keywords and extra and required <= set(named):
            yield replace(self._base, first="keywords", keys=(*named, *extra))
        if named:
            yield replace(self._base, first="keywords", keys=named)
        yield replace(self._base, keys=tuple(key for key in allowed if key in tensors or _is_constant(head[key])))
        if len(fields := extra if len(tensors) > 1 else tensors) == 1:
            yield replace(self._base, first="field", keys=tuple(fields))

    def _input_counts(self, elements: list[Any]) -> range:
        """How many of the leading elements could be inputs."""
        least = most = min(self._min_inputs, len(elements))
        while most < len(elements) and self._may_be_input(most, elements):
            most += 1
        return range(least, most + 1)

    def _may_be_input(self, index: int, elements: list[Any]) -> bool:
        value = elements[index]
        if not isinstance(value, Tensor) or not value.ndim:
            return False
        is_labels = class_indices(value, len(value)) is not None
        if index >= len(self._positional):
            return self._takes_more and not (is_labels and index + 1 == len(elements))
        parameter = self._positional[index]
        if parameter.default is not None or is_target_name(parameter.name):
            return False
        return not is_labels or (is_length_name(parameter.name) and index + 1 < len(elements))

    def _tried(self, call_format: CallFormat, item: Any) -> CallFormat | None:
        """None if the network fails on `item`, or ignores its last element. Unread extra keywords are left out."""
        assert self._model is not None
        try:
            batch: Batch = next(by_size(call_format(item)[:2], 2))[1].at_least_two()
            with torch.no_grad(), torch.random.fork_rng(devices=[]), TensorReads() as reads:
                batch.feed(self._model)
        except Exception:  # the user's forward can raise anything
            return None
        if call_format.inputs > self._min_inputs and batch.args[-1] not in reads:
            return None
        named = {parameter.name for parameter in self._named}
        unread = [
            k for k, v in batch.kwargs.items() if k not in named and not any(x in reads for x in output_tensors(v))
        ]
        return replace(call_format, keys=tuple(key for key in call_format.keys if key not in unread))

    def _choose(self, working: list[CallFormat]) -> CallFormat:
        """The network runs with each of these numbers of inputs. Only the parameters' names can then decide."""
        for index in range(working[0].inputs, working[-1].inputs):
            name = self._base.names[index] if index < len(self._base.names) else ""
            if not ("mask" in name or name.endswith("_ids") or is_length_name(name)):
                raise InputError(
                    f"element {index + 1} of a batch may be a target or forward's {name or 'next input'}: give an "
                    "input as ((x1, x2), y) or ((x1, x2),), and a target as ((x,), y)"
                )
        return working[-1]


def _is_constant(value: Any) -> bool:
    """A setting, such as a task's name, and not a list with a text for each sample."""
    return isinstance(value, bool | int | float | str)
