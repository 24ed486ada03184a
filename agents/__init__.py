"""The agents, and `search`, which trains one on a pruning problem and returns the best network."""

from typing import TYPE_CHECKING

from amc_env.base.lazy import on_first_use

if TYPE_CHECKING:
    from agents.searching import search
    from agents.selection.result import Result
else:
    __getattr__, __dir__ = on_first_use(globals(), Result="selection.result", search="searching")

__all__ = ["Result", "search"]
