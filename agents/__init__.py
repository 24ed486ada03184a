"""Who proposes the actions, and the search that delivers the best network."""

from typing import TYPE_CHECKING

from amc_env.base.lazy import on_first_use

if TYPE_CHECKING:
    from agents.searching import search
    from agents.selection.result import Result
else:
    __getattr__, __dir__ = on_first_use(globals(), Result="selection.result", search="searching")

__all__ = ["Result", "search"]
