"""`amc search`."""

from contextlib import nullcontext
from typing import Any

from agents.run.location import RunLocation
from agents.run.reading import read_config
from agents.searching import Search, check_search
from agents.settings import SearchSettings
from amc_env.base.folders import is_unused
from amc_env.base.progress import Progress
from amc_env.base.versions import NEWEST_ANALYSIS
from amc_env.errors import InputError
from experiments.cli.command import fill, flags_for
from experiments.cli.flags import Output, Source, UserFunctions
from experiments.cli.summary import print_summary
from experiments.jobs.common import announce, load_and_check, location_for, with_stored_sources


def run(given: dict[str, Any]) -> None:
    resume = given.get("resume")
    path, settings = check_search(flags_for(SearchSettings, given), given.get("out"), resume)
    if resume and not is_unused(resume):
        given = with_stored_sources(resume, read_config(resume), given) | {"allow_chance": True}
    elif resume and "model" not in given:
        raise InputError(f"{resume} holds no run to resume: repeat the original search command, with all its flags")
    functions, output = fill(UserFunctions, given), fill(Output, given)
    stored = RunLocation(path, {}, bool(resume)) if path else None
    with stored.threads() if stored else nullcontext():
        version = stored.analysis_version() if stored else NEWEST_ANALYSIS
        loaded, setup = load_and_check(fill(Source, given), functions, settings, output, version)
        setup = stored.as_begun(setup) if stored else setup
        search = Search(setup, settings, loaded.test, Progress(output.quiet))
        location = location_for(loaded, functions, path, bool(resume))
        announce(loaded, setup, location.path, settings.finalists)
        print_summary(search.run(location), bool(setup.user_metric))
