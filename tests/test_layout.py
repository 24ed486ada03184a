import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {"amc_env": set(), "models": set(), "agents": {"amc_env"}, "experiments": {"amc_env", "models", "agents"}}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_go_one_way(package):
    imported = set()
    for file in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.split(".")[0])
    assert imported & set(MAY_IMPORT) <= MAY_IMPORT[package] | {package}


def test_every_folder_is_a_package_so_that_the_wheel_holds_it():
    folders = {file.parent for top in MAY_IMPORT for file in (ROOT / top).rglob("*.py")}
    assert [folder for folder in folders if not (folder / "__init__.py").exists()] == []
