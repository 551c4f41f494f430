"""Imports run one way, and what is public is what the docs list."""

import ast
import re
import subprocess
import sys

import envfleet
from support import ROOT

SOURCE = ROOT / "src" / "envfleet"
# Each may import those on later lines, and every module that is not listed.
LAYERS = [
    {"cli"},
    {"adapters"},
    {"play", "sync"},
    {"entry"},
    {"controller"},
    {"cost"},
    {"client", "balancer", "node"},
    {"runtimes"},
    {"wire"},
]


def rank(part):
    return next((number for number, layer in enumerate(LAYERS) if part in layer), len(LAYERS))


def imports(tree):
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            continue
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        yield from imports(node)


def test_imports_run_downwards():
    upwards, seen = [], 0
    for file in set(SOURCE.rglob("*.py")) - {SOURCE / "__main__.py"}:
        part = file.relative_to(SOURCE).parts[0].removesuffix(".py")
        for name in imports(ast.parse(file.read_text())):
            package, other, *_ = [*name.split("."), ""]
            seen += package == "envfleet"
            if package == "envfleet" and other != part and rank(other) <= rank(part) and rank(other) < len(LAYERS):
                upwards.append(f"{file.relative_to(SOURCE)} imports {name}")
    assert seen > 100 and not upwards


def loaded_by(code):
    script = f"import sys; before = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stderr.split()} - sys.stdlib_module_names


def test_what_runs_beside_an_environment_needs_no_package():
    guests = "fork_server", "serve", "kinds.classes", "kinds.reward_functions"
    code = "import envfleet; envfleet.Environment, envfleet.ShellTools\n"
    assert loaded_by(code + "\n".join(f"import envfleet.guest.{name}" for name in guests)) == {"envfleet"}


def test_help_loads_no_package():
    assert loaded_by("from envfleet.cli import main\ntry: main(['--help'])\nexcept SystemExit: pass") == {"envfleet"}


def test_the_exports_and_commands_are_those_in_the_docs():
    from envfleet.cli import COMMANDS

    rows = dict(re.findall(r"(?m)^\| (.+?) \| (.+) \|$", (ROOT / "docs" / "compatibility.md").read_text()))
    assert set(re.findall(r"`(\w+)`", rows["`envfleet`"])) == set(envfleet.__all__)
    assert set(re.findall(r"`(\w+)`", rows["Commands"])) == set(COMMANDS)
    assert all(getattr(envfleet, name) for name in envfleet.__all__)


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    links = [
        (page, *link.partition("#")[::2])
        for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
        for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text())
    ]
    broken = [
        (page.name, path, anchor)
        for page, path, anchor in links
        if not (target := page.parent / path if path else page).exists() or (anchor and anchor not in anchors(target))
    ]
    assert links and not broken
