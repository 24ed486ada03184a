"""The order of imports, and the map of it in docs/architecture.md."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"amc_env": set(), "models": set(), "agents": {"amc_env"}, "experiments": {"amc_env", "models", "agents"}}
# Within a package, each entry may import only those before it.
ORDER = {
    "amc_env": """errors base data graph parts sparsity constraints wall settings surgery analysis recovery deploy
        evaluation latency prior scheduling oneshot tuning reward problem embedding shaping env stepwise_env
        wrappers""",
    "agents": "settings policies parallel loop selection run searching",
    "models": "errors names networks data loading examples embedded",
    "experiments": "cli search inspect export apply finetune train benchmark formats benchmarks jobs __main__",
}


def imported_names(file):
    """Every dotted name that the file imports, also inside functions."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import, which this test cannot follow"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def entries(package):
    """The package's modules and folders, each with its files."""
    found = {}
    for file in sorted((ROOT / package).rglob("*.py")):
        found.setdefault(file.relative_to(ROOT / package).parts[0].removesuffix(".py"), []).append(file)
    del found["__init__"]
    return found


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_between_packages_go_one_way(package):
    imported = {name[0] for file in (ROOT / package).rglob("*.py") for name in imported_names(file)}
    assert imported & set(MAY_IMPORT) <= MAY_IMPORT[package] | {package}


@pytest.mark.parametrize("package", ORDER)
def test_imports_within_a_package_follow_its_order(package):
    order, found = ORDER[package].split(), entries(package)
    assert sorted(order) == sorted(found), "give every module and folder a place in ORDER"
    upward = [
        f"{file.relative_to(ROOT)} imports {'.'.join(name)}"
        for position, entry in enumerate(order)
        for file in found[entry]
        for name in imported_names(file)
        if name[0] == package and name[1] not in order[: position + 1]
    ]
    assert upward == []


@pytest.mark.parametrize("package", ["amc_env", "agents", "models"])
def test_no_two_modules_of_a_package_share_a_name(package):
    names = Counter(file.name for file in (ROOT / package).rglob("*.py") if file.name != "__init__.py")
    assert [name for name, count in names.items() if count > 1] == []


def test_every_folder_is_a_package_and_is_on_the_map():
    folders = {file.parent for top in MAY_IMPORT for file in (ROOT / top).rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []  # the wheel would lack it
    page = (ROOT / "docs/architecture.md").read_text()
    assert [folder for folder in folders if f"{folder.name}/" not in page] == []


def test_tests_take_no_fixture_from_the_benchmarks():
    files = [file for file in (ROOT / "tests").rglob("*.py") if file.parent.name != "benchmarks"]
    assert [f for f in files if any(name[:2] == ["experiments", "benchmarks"] for name in imported_names(f))] == []
