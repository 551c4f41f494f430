"""The table of faults is complete and consistent, and it alone says what a reason means."""

import ast
import re
from typing import get_args

import pytest

from envfleet import errors, faults
from envfleet.controller.providers.skypilot.driver.messages import Reason
from support import ROOT

SOURCE = ROOT / "src" / "envfleet"
TREES = {
    file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text())
    for file in sorted(SOURCE.rglob("*.py"))
    if file != SOURCE / "faults.py"
}
ROWS = {(kind.__name__, reason) for kind, reason in faults.FAULTS}
EQUALITIES = ast.Eq | ast.NotEq | ast.In | ast.NotIn | ast.Is | ast.IsNot


def literals(value, scope):
    """The texts that an expression can be, as far as the scope spells them out."""
    match value:
        case ast.Constant(str(text)):
            return {text}
        case ast.IfExp():
            return literals(value.body, scope) | literals(value.orelse, scope)
        case ast.Name(name) if scope is not None:
            assignments = [node for node in ast.walk(scope) if isinstance(node, ast.Assign)]
            values = [node.value for node in assignments if ast.unparse(node.targets[0]) == name]
            return {text for each in values for text in literals(each, None)}
    return set()


def raised(tree):
    """(class, reason) of each error that is made with a reason that is spelt out."""
    found = set()
    for scope in [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))]:
        for call in ast.walk(scope):
            if isinstance(call, ast.Call) and (kind := ast.unparse(call.func).rpartition(".")[2]) in errors.KINDS:
                for given in (keyword.value for keyword in call.keywords if keyword.arg == "reason"):
                    found |= {(kind, text) for text in literals(given, None if scope is tree else scope) if text}
    return found


def is_reason(node):
    match node:
        case ast.Name("reason") | ast.Attribute(attr="reason") | ast.Subscript(slice=ast.Constant("reason")):
            return True
        case ast.Call(ast.Attribute(attr="get"), [ast.Constant("reason"), *_]):
            return True
        case ast.Tuple(items) | ast.List(items) | ast.Set(items):
            return any(map(is_reason, items))
    return False


def compares_a_reason(node):
    match node:
        case ast.Compare(left, operators, others):
            return any(isinstance(each, EQUALITIES) for each in operators) and any(map(is_reason, [left, *others]))
        case ast.Match(subject):
            return is_reason(subject)
        case ast.MatchClass(kwd_attrs=names):
            return "reason" in names
        case ast.MatchMapping(keys):
            return any(isinstance(key, ast.Constant) and key.value == "reason" for key in keys)
    return False


def test_every_fault_that_is_raised_has_a_row():
    found = {fault for tree in TREES.values() for fault in raised(tree)}
    assert {("RolloutLost", "node_lost"), ("WorkspaceError", "missing")} <= found
    found |= {("LaunchError", reason) for reason in get_args(Reason)}
    found |= {(name, kind.reason) for name, kind in errors.KINDS.items()}
    assert found - ROWS == set()


def test_every_row_has_a_reason_that_the_source_spells():
    texts = {node.value for tree in TREES.values() for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    assert {reason for _, reason in ROWS} - texts <= {faults.ENVIRONMENT, faults.ATTEMPTS.reason}


def test_no_row_is_written_twice():
    named = [row for name, row in vars(faults).items() if isinstance(row, faults.Fault)]
    assert len({(row.kind, row.reason) for row in named}) == len(named) > 50
    assert all(faults.of(row.kind("", reason=row.reason)) is row for row in named)


def test_every_reason_that_the_docs_name_has_a_row():
    text = " ".join(" ".join(page.read_text().split()) for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")))
    named = set(re.findall(rf"`({'|'.join(errors.KINDS)})`,? (?:with )?(?:the )?reason `(\w+)`", text))
    assert named and named - ROWS == set()


def test_no_code_but_the_table_compares_a_reason():
    found = [(path, node) for path, tree in TREES.items() for node in ast.walk(tree) if compares_a_reason(node)]
    assert [f"{path}:{node.lineno}" for path, node in found] == []


@pytest.mark.parametrize(
    "code",
    [
        "error.reason == 'busy'",
        "'busy' != reason",
        "fields['reason'] in WORDS",
        "fields.get('reason') not in WORDS",
        "(kind, error.reason) == PAIR",
        "match error.reason:\n case 'busy': pass",
        "match error:\n case FleetError(reason='busy'): pass",
        "match fields:\n case {'reason': 'busy'}: pass",
    ],
)
def test_each_way_to_compare_a_reason_is_seen(code):
    assert any(map(compares_a_reason, ast.walk(ast.parse(code))))


RULES = {
    "only a lost rollout is recovered": lambda row: not row.recoverable or row.kind is errors.RolloutLost,
    "what is recovered has ended": lambda row: not row.recoverable or row.ends_rollout,
    "nothing is tried again on an ended fleet": lambda row: (
        not row.ends_fleet or not (row.recoverable or row.transient)
    ),
    "only recoveries are counted against a rollout": lambda row: not row.self_inflicted or row.recoverable,
    "what ends a rollout may have run": lambda row: not row.ends_rollout or row.may_have_run,
    "an environment never speaks for the fleet": lambda row: row.reason != faults.ENVIRONMENT or not row.ends_fleet,
    "a fault is an error in HTTP too": lambda row: 400 <= row.status < 600,
}


@pytest.mark.parametrize("rule", RULES)
def test_every_row_keeps_the_rule_that(rule):
    assert [row for row in faults.FAULTS.values() if not RULES[rule](row)] == []
