"""The folders are as laid out, imports point one way, a checkout uses its own package, and the wheel is whole."""

import ast
import functools
import graphlib
import os
import re
import shutil
import sys
import zipfile

import pytest

import common
import tiny
from tiny import ROOT

LAYERS = [  # each imports only from itself and from those before it
    *("", "console", "settings", "flag_table", "source_code"),
    *("sandbox", "data", "rewards", "verifiers", "distributed", "storage", "model", "rollout"),
    *("reports", "train", "replay"),
]
GROUPS, WITHOUT_TORCH = LAYERS[LAYERS.index("sandbox") :], LAYERS[: LAYERS.index("distributed")]
IMPORT_IN_TEXT = re.compile(
    r"(?:^|;) *(from [\w.]+ import \*|(?:from [\w.]+ )?import [\w.]+(?:, [\w.]+)*)", re.MULTILINE
)


def module_name(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
    return name.removeprefix("scripts.").removeprefix("benchmarks.").removesuffix(".__init__")


SOURCES = {
    module_name(path): path.read_text(encoding="utf-8") for path in [*ROOT.glob("*.py"), *ROOT.glob("scripts/**/*.py")]
}


def layer(module):
    """The group or top-level module within the package, or None for a module outside it."""
    package, name, *_ = f"{module}.".split(".")
    return name if package == "plain_rlvr" else None


def names_imported(text):
    """Every dotted name that a program imports: in functions, through importlib, and in programs held in strings."""
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                yield from (f"{'.' * level}{module}.{alias.name}" for alias in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name
            case ast.Constant(str(program)):
                for statement in IMPORT_IN_TEXT.findall(program):
                    yield from names_imported(statement)


@functools.cache
def imported(text):
    """The modules of ours that a program imports, and the first part of each other name."""
    found = set()
    for name in names_imported(text):
        while "." in name and name not in SOURCES:
            name = name.rpartition(".")[0]
        found.add(name)
    return found


def fault(module, target):
    """The rule that an import breaks, if any."""
    own, theirs = layer(module), layer(target)
    if not target:
        return "a relative import"
    if module in tiny.SCRIPTS and target in SOURCES and target != "common":
        return "a script imports only common"
    if (own is not None or module == "common") and target in SOURCES and theirs is None:
        return "common and the package import no script or command"
    if None not in (own, theirs) and LAYERS.index(theirs) > LAYERS.index(own):
        return "a group imports only from those above it"
    if own in WITHOUT_TORCH and target == "torch":
        return "this group needs no torch"
    return None


def faults(sources):
    graph = {module: imported(text) - {module} for module, text in sources.items()}  # a module may start itself
    found = [f"{x} imports {y}: {rule}" for x, targets in graph.items() for y in targets if (rule := fault(x, y))]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {' <- '.join(error.args[1])}")
    return found


def test_imports_point_one_way():
    assert faults(SOURCES) == []


@pytest.mark.parametrize(
    ("module", "planted", "rule"),
    [
        ("plain_rlvr.data.cells", "from plain_rlvr.verifiers import thinking", "only from those above"),
        ("plain_rlvr.storage.atomic", "def f():\n    import plain_rlvr.model.cpu", "only from those above"),
        ("plain_rlvr.console", "importlib.import_module('plain_rlvr.source_code')", "only from those above"),
        ("plain_rlvr.data.cells", "from ..train import loop", "a relative import"),
        ("plain_rlvr.rewards.worker", "def f():\n    from plain_rlvr.rewards.pool import Pool", "a cycle"),
        ("plain_rlvr.rewards.pool", "PROGRAM = 'import sys; import testbed'", "no script or command"),
        ("plain_rlvr.train.loop", "PROGRAM = f'{x}\\nfrom score import main'", "no script or command"),
        ("common", "import prepare", "no script or command"),
        ("dapo", "from plain_rlvr.console import say", "only common"),
        ("plain_rlvr.verifiers.thinking", "def f():\n    from torch.nn import Linear", "no torch"),
    ],
)
def test_a_planted_import_is_found(module, planted, rule):
    assert any(rule in found for found in faults(SOURCES | {module: f"{SOURCES[module]}\n{planted}"}))


def test_the_folders_are_those_of_the_layout():
    assert {path.stem for path in ROOT.glob("*.py")} == {"common", *tiny.SCRIPTS}
    assert len([path for path in ROOT.glob("scripts/[!.]*") if path.is_file()]) <= 20
    assert {layer(module) for module in SOURCES} == {None, *LAYERS}
    assert [group for group in GROUPS if not ast.get_docstring(ast.parse(SOURCES[f"plain_rlvr.{group}"]))] == []
    folders = {str(path.parent.relative_to(ROOT / "tests")) for path in ROOT.glob("tests/**/test_*.py")}
    assert folders == {*GROUPS, "papers", "project"}


@pytest.mark.parametrize("pattern", ["*o.py", "tests/fixtures/release_3/project/run/source/vapo.py"])
def test_scripts_use_only_what_common_offers(pattern):
    nodes = [node for script in ROOT.glob(pattern) for node in ast.walk(ast.parse(script.read_text()))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "common"}
    assert len(used) > 15 and used <= set(common.__all__) <= set(vars(common))


def test_data_rewards_and_verifiers_load_no_torch_through_a_library():
    modules = ", ".join(module for module in SOURCES if layer(module) in WITHOUT_TORCH)
    done = tiny.run(
        [sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)"], cwd=ROOT / "scripts"
    )
    assert done.stdout == "False\n", done.stderr


def copy_of_the_source(folder):
    shutil.copytree(ROOT / "scripts", folder / "scripts", ignore=shutil.ignore_patterns("__pycache__"))
    for path in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "LICENSE"]:
        shutil.copy(path, folder)
    return folder


TRAIN = """
import runpy, sys
path = list(sys.path)
import common, dapo, plot, score
assert (plot.OWNER, score.OWNER) == ("user", "user") and sys.path[: len(path)] == path
common.launch(dapo.main, common.parse_args(dapo.Args, dapo.PRESETS))
files = [common.__file__, sys.modules["plain_rlvr.train.loop"].__file__]

sys.path.remove(common.__file__.removesuffix("/common.py"))  # a command has to find it by itself
del sys.modules["common"]
sys.argv = [str(sys.modules["plain_rlvr"].COMMANDS / "evaluate.py"), "--model", "run", "--samples", "1"]
sys.argv += ["--reward", "reward.py"]
print(*files, runpy.run_path(sys.argv[0], run_name="__main__")["common"].__file__)
"""
REWARD = """
import plain_rlvr, verify_code, verify_math
from score import untimed

def score(response, answer):
    assert plain_rlvr.__file__.startswith({root!r})
    return float(response.startswith(tuple("02468")))

def check_setup():
    assert verify_code.score("```python\\nx = 1\\n```", ["assert x == 1"]) == verify_math.score("#### 2^3", "8") == 1
"""


def train_from(root, work):
    """Train and evaluate in a folder with modules of the user's that have our names, beside another installation."""
    tiny.write_task(work)
    for name in ("plot", "score"):
        (work / f"{name}.py").write_text("OWNER = 'user'")
    (work / "reward.py").write_text(REWARD.format(root=str(root)))
    (work / "other/plain_rlvr").mkdir(parents=True)
    for name in ("common.py", "plain_rlvr/__init__.py"):
        (work / "other" / name).write_text("raise ImportError('another installation')")
    paths = [root, work / "other"]
    argv = [sys.executable, "-c", TRAIN, *tiny.words("dapo", "run", "--steps 1 --plot")]
    done = tiny.run(argv, cwd=work, env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))})
    assert done.returncode == 0, done.stderr
    assert all(path.startswith(str(root)) for path in done.stdout.split()[-3:]) and (work / "run/curves.png").exists()
    assert (work / "runs/evaluation/results.json").exists()


def test_a_checkout_uses_its_own_package_and_leaves_the_users_names_alone(tmp_path):
    train_from(copy_of_the_source(tmp_path / "checkout"), tmp_path / "work")


def test_the_wheel_holds_every_source_file_but_the_benchmarks_and_trains(tmp_path):
    source, site = copy_of_the_source(tmp_path / "source"), tmp_path / "site"
    build = f"from setuptools import build_meta; build_meta.build_wheel({str(tmp_path)!r})"
    tiny.run([sys.executable, "-c", build], cwd=source, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    names = [str(path.relative_to(ROOT)) for path in [*ROOT.glob("*.py"), *ROOT.glob("scripts/**/*.py")]]
    names = [name for name in names if not name.startswith("scripts/benchmarks/")]
    installed = [
        name.replace("scripts/plain_rlvr/", "plain_rlvr/").replace("scripts/", "plain_rlvr_scripts/") for name in names
    ]
    assert sorted(str(path.relative_to(site)) for path in site.rglob("*.py")) == sorted(installed)
    train_from(site, tmp_path / "work")
