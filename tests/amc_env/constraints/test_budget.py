import pytest

from amc_env import Budget, InputError

ORIGINAL = {"macs": 100_000_000, "params": 1000}


@pytest.mark.parametrize(
    ("budget", "limits"),
    [
        (0.5, {"macs": 50_000_000}),
        (0.29, {"macs": 29_000_000}),
        ("50%", {"macs": 50_000_000}),
        (1, {"macs": 100_000_000}),
        ("MACs = 20M", {"macs": 20_000_000}),
        ("macs=2e7", {"macs": 20_000_000}),
        ("macs=1G", {"macs": 100_000_000}),
        (["0.5", "params=0.3"], {"macs": 50_000_000, "params": 300}),
        (Budget(params=250), {"params": 250}),
    ],
)
def test_each_form_of_budget_parses_and_round_trips(budget, limits):
    parsed = Budget.parse(budget)
    assert parsed.limits(ORIGINAL) == limits
    assert Budget.parse(parsed.texts()) == parsed


@pytest.mark.parametrize(
    "budget",
    [
        0,
        -0.5,
        50,
        "150%",
        "half",
        "nan",
        "macs=1.5",
        "macs=",
        "mac=0.5",
        "latency=4",
        "latency=0ms",
        "macs=4ms",
        [],
        ["0.5", "0.4"],
        None,
    ],
)
def test_an_invalid_budget_is_refused(budget):
    with pytest.raises(InputError):
        Budget.parse(budget)


@pytest.mark.parametrize(
    ("budget", "share"),
    [("latency=0.6", 0.6), ("latency=60%", 0.6), ("latency = 4 ms", 0.5), ("0.5ms", 1 / 16), ("latency=800us", 0.1)],
)
def test_a_latency_budget_is_a_share_or_a_time(budget, share):
    parsed = Budget.parse([budget, "0.5"])
    assert parsed.latency_share(8.0) == pytest.approx(share) and parsed.limits(ORIGINAL) == {"macs": 50_000_000}
    assert Budget.parse(parsed.texts()) == parsed
