"""Imports run one way, the four library folders stay independent, and an installed litflock is whole."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
PLUG_INS = ["lit_models", "datamodules", "callbacks", "strategies"]
FOLDERS = [*PLUG_INS, "common", "scripts"]
#: Each imports only those before it.
LIBRARY = [*PLUG_INS, "config", "launching", "outputs", "catalog", "planning", "power", "serving", "runs", "reports"]
LIBRARY = ["common", *LIBRARY, "sweeps", "pool", "scripts"]
WITHOUT_LIGHTNING = ["graphs", "algorithms", "net", "transport", "site", "execution", "simulation"]
GOSSIP = ["errors", "fault_schedule", "options", *WITHOUT_LIGHTNING, "adapter", "strategy", "check"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_folders(path):
    return [name.split(".")[1] for name in imports(path) if name.startswith("litflock.")]


@pytest.mark.parametrize("folder", [*PLUG_INS, "common"])
def test_a_library_folder_imports_only_itself_and_common(folder):
    found = {(name, str(path)) for path in (ROOT / folder).rglob("*.py") for name in imported_folders(path)}
    assert found
    assert {(name, path) for name, path in found if name not in (folder, "common")} == set()


def source_files():
    """By module name. `rglob` does not follow the links in `litflock/`."""
    files = {
        ("litflock", *path.relative_to(ROOT).with_suffix("").parts): path
        for folder in FOLDERS
        for path in (ROOT / folder).rglob("*.py")
    }
    files |= {path.relative_to(ROOT).with_suffix("").parts: path for path in (ROOT / "litflock").rglob("*.py")}
    return {".".join(parts).removesuffix(".__init__"): path for parts, path in files.items()}


def import_graph():
    """With the imports inside functions and those for type checkers."""
    files, graph = source_files(), nx.DiGraph()
    for module, path in files.items():
        for name in imports(path):
            home = name if name in files else name.rpartition(".")[0]
            if home in files and home != module:
                graph.add_edge(module, home)
    return graph


def test_there_is_no_import_circle():
    assert [circle for circle in nx.strongly_connected_components(import_graph()) if len(circle) > 1] == []


@pytest.mark.parametrize(
    ("package", "layers"), [("litflock", [*LIBRARY, "__main__"]), ("litflock.strategies.gossip", GOSSIP)]
)
def test_imports_run_down_the_layers(package, layers):
    def height(module):
        return layers.index(module.removeprefix(f"{package}.").split(".")[0])

    inside = [pair for pair in import_graph().edges if all(module.startswith(f"{package}.") for module in pair)]
    assert len(inside) > 100
    assert [(user, used) for user, used in inside if height(user) < height(used)] == []


@pytest.mark.parametrize(
    "part",
    [
        *(f"gossip/{layer}" for layer in WITHOUT_LIGHTNING),
        *(f"burst/{name}.py" for name in ("plan", "planner", "profile")),
    ],
)
def test_only_the_adapter_and_the_strategies_know_lightning(part):
    place = ROOT / "strategies" / part
    names = {name for path in (place.rglob("*.py") if place.is_dir() else [place]) for name in imports(path)}
    assert names
    assert {name for name in names if name.startswith("lightning.")} == set()


def test_the_simulation_is_imported_only_where_a_run_turns_out_to_need_it():
    def at_the_top(path):
        statements = ast.parse(path.read_text(encoding="utf-8")).body
        return [each.module for each in statements if isinstance(each, ast.ImportFrom)]

    simulation = "litflock.strategies.gossip.simulation"
    outside = {
        name: path for name, path in source_files().items() if not name.startswith((simulation, "litflock.scripts"))
    }
    assert [
        name for name, path in outside.items() if any(each.startswith(simulation) for each in at_the_top(path))
    ] == []


def test_only_net_talks_to_other_processes():
    gossip = ROOT / "strategies" / "gossip"
    talks = re.compile(r"\bdist\.(?!is_|GroupMember)\w+\(|\bsocket\.\w+\(")
    talking = {
        path.relative_to(gossip).parts[0] for path in gossip.rglob("*.py") if talks.search(path.read_text("utf-8"))
    }
    assert talking == {"net"}


def test_editors_find_every_folder_under_its_installed_name():
    assert [(ROOT / "litflock" / folder).resolve() for folder in FOLDERS] == [ROOT.resolve() / name for name in FOLDERS]


@pytest.mark.slow
def test_the_import_alone_gives_the_strategies_their_names():
    code = "import litflock.strategies, lightning as L; print(L.Trainer(strategy='gossip', devices=1).strategy)"
    assert "GossipStrategy" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_help_needs_no_torch():
    code = "import sys; from litflock.scripts.cli import main; main(['--help']); assert 'torch' not in sys.modules"
    assert "colocate" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_an_installed_copy_is_whole_and_runs_beside_a_users_folders_of_the_same_names(tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    for folder in ("litflock", *FOLDERS):
        shutil.copytree(ROOT / folder, source / folder, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source) for name in FOLDERS for path in (source / name).rglob("*") if path.is_file()}
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
    ]
    subprocess.run([*pip, "--target", site, source], check=True)
    assert {path for path in files if not (site / "litflock" / path).is_file()} == set()

    for folder in PLUG_INS:
        (project / folder).mkdir(parents=True)
        (project / folder / "__init__.py").write_text("raise ImportError('not litflock')", encoding="utf-8")
    # -S keeps the checkout's editable install out of reach.
    paths = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    command = [sys.executable, "-S", "-m", "litflock", "train", "--recipe", "fmnist-ring16-alpha0.01-best"]
    command += ["--dataset", "synthetic", "--epochs", "1", "--final_rounds", "1", "--out", "run"]
    subprocess.run(command, cwd=project, env={**os.environ, "PYTHONPATH": paths}, check=True)
    assert (project / "run/results.json").is_file()
