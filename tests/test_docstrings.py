"""Every class, and every public function, method and property, says what it is."""

import ast

from support import ROOT

SOURCE = ROOT / "src"
FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
# A tool's docstring is for the model, and the others repeat a definition that has one.
EXEMPT_DECORATORS = {"tool", "overload", "setter"}
# Its methods are fastmcp's, and described there.
MIRRORS = {"McpClient"}


def last_name(node):
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return ast.unparse(node).rpartition(".")[2]


def functions_in(scope):
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, FUNCTIONS):
            yield node
        elif not isinstance(node, ast.ClassDef):
            yield from functions_in(node)


def undocumented(trees):
    """The place and name of each definition that lacks a docstring and should have one."""
    classes = [(path, node) for path, tree in trees.items() for node in ast.walk(tree) if type(node) is ast.ClassDef]

    def inherited(child):
        names = set()
        for _, base in classes:
            if base is not child and base.name in map(last_name, child.bases):
                names |= {method.name for method in functions_in(base) if ast.get_docstring(method)} | inherited(base)
        return names

    def public(scope, exempt):
        return [
            function
            for function in functions_in(scope)
            if not function.name.startswith("_")
            and function.name not in exempt
            and not EXEMPT_DECORATORS & set(map(last_name, function.decorator_list))
        ]

    due = list(classes)
    for path, tree in trees.items():
        exempt = {"arguments", "main"} if path.startswith("envfleet/cli/") else set()
        due += [(path, function) for function in public(tree, exempt)]
    for path, node in classes:
        if node.name not in MIRRORS:
            due += [(path, method) for method in public(node, inherited(node))]
    return sorted(f"{path}: {node.name}" for path, node in due if not ast.get_docstring(node))


def test_the_source_is_documented():
    trees = {file.relative_to(SOURCE).as_posix(): ast.parse(file.read_text()) for file in SOURCE.rglob("*.py")}
    assert len(trees) > 100
    assert undocumented(trees) == []


def test_only_an_override_of_a_documented_method_is_excused():
    source = """
class Base:
    "A base."
    def told(self): "Documented."
class _Child(Base):
    def told(self): ...
    def new(self): ...
    def _private(self): ...
def main(): ...
"""
    assert undocumented({"a.py": ast.parse(source)}) == ["a.py: _Child", "a.py: main", "a.py: new"]
