"""Imports run one way, and what is public is what the docs list."""

import graphlib
import re
import subprocess
import sys
import tomllib

import grimp

import envfleet
from envfleet.runtimes.build import _SHARED_WITH_GUESTS
from support import ROOT

SHARED = {f"envfleet.{name}" for name in _SHARED_WITH_GUESTS if name != "__init__"}


def test_the_import_contracts_hold():
    script = "from importlinter.cli import lint_imports_command; lint_imports_command(['--no-cache'])"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and " kept, 0 broken" in done.stdout, done.stdout + done.stderr


def test_no_circle_runs_through_a_packages_own_module():
    graph = grimp.build_graph("envfleet", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    order = list(graphlib.TopologicalSorter(imports).static_order())  # Raises, naming the circle.
    assert order.index("envfleet.errors") < order.index("envfleet")


def test_the_contract_for_boxes_names_what_is_shipped_into_them():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    [contract] = [each for each in contracts if each["name"] == "A box holds all that the guest imports"]
    assert set(contract["source_modules"]) == {"envfleet.guest", *SHARED}
    assert {line.partition(" -> ")[2].removesuffix(".**") for line in contract["ignored_imports"]} <= SHARED


def loaded_by(code):
    script = f"import sys; before = set(sys.modules)\n{code}\nprint(*set(sys.modules) - before, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stderr.split()} - sys.stdlib_module_names


def test_what_runs_beside_an_environment_needs_no_package():
    guests = grimp.build_graph("envfleet", cache_dir=None).find_descendants("envfleet.guest")
    assert "envfleet.guest.kinds.classes" in guests
    code = "import envfleet; envfleet.Environment, envfleet.ShellTools, envfleet.__version__\n"
    assert loaded_by(code + "\n".join(f"import {name}" for name in sorted(guests | SHARED))) == {"envfleet"}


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
