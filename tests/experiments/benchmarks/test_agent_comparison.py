from agents.settings import SearchSettings
from amc_env.problem.problem import prepare_problem
from amc_env.problem.setup import check_inputs
from experiments.benchmarks.agent_comparison import _Search


def test_races_count_against_evolution_and_an_extended_search_equals_a_long_one(trained, data):
    settings = SearchSettings(agent="evolution", budget=0.2, calibration_images=64, episode_images=24)
    setup = check_inputs(trained, data, settings)
    problem = prepare_problem(setup)
    extended = _Search(setup, problem, settings)
    first, longer = extended.up_to(8), extended.up_to(24)
    assert len(first) < len(longer) < 24 and longer == _Search(setup, problem, settings).up_to(24)
