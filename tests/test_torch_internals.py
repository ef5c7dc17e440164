"""The private parts of torch that the package uses stay few, in one place, and out of `import tracekern`."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import torch
from conftest import HUNG_SECONDS

import tracekern as tk

PACKAGE = Path(tk.__file__).parent
INTERNALS = PACKAGE / "torch_internals"
OUTSIDE = [
    node for path in PACKAGE.rglob("*.py") if path.parent != INTERNALS for node in ast.walk(ast.parse(path.read_text()))
]


def imported(nodes):
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return {f"{getattr(x, 'module', '')}.{alias.name}".lstrip(".") for x in imports for alias in x.names}


def test_no_private_module_is_imported_elsewhere():
    assert not [name for name in imported(OUTSIDE) if re.match(r"torch\b.*\.(_|experimental)", name)]


def test_no_private_attribute_is_read_elsewhere():
    private = {ast.unparse(x) for x in OUTSIDE if isinstance(x, ast.Attribute) and re.match(r"_[^_]", x.attr)}
    ours = {use.rpartition(".")[2] for use in private if re.fullmatch(r"(self|cls)\.\w+", use)}
    ours |= {node.name for node in OUTSIDE if isinstance(node, ast.FunctionDef)}
    ours |= {"_asdict", "_fields", "_make", "_replace", "_getframe"}  # the standard library's
    assert not sorted(use for use in private if use.rpartition(".")[2] not in ours and "aten." not in use)


def test_no_private_name_is_spelled_in_a_string():
    texts = [x.value for x in OUTSIDE if isinstance(x, ast.Constant) and isinstance(x.value, str)]
    of_modules = vars(torch.nn.Module()).keys() - {"training"}
    assert not [text for text in texts if text.startswith("torch._") or text in of_modules]


def test_nothing_else_looks_inside_a_symbolic_number():
    uses = [ast.unparse(x) for x in OUTSIDE if isinstance(x, ast.Attribute)]
    assert not [use for use in uses if re.search(r"\.node\.(expr|pytype|hint|has_hint|shape_env)$", use)]


def test_dynamo_is_reached_only_through_its_frame():
    """Most of its names have no underscore, so what matters is that nothing else gets hold of its objects."""
    names = {x.attr for x in OUTSIDE if isinstance(x, ast.Attribute)}
    assert not names & {"_translator", "_mirror", "as_proxy", "realize", "make_guard", "graph_break"}
    assert not [name for name in imported(OUTSIDE) if name.startswith("tracekern.torch_internals.mirror")]


def test_every_private_import_is_needed():
    """The linter cannot tell, because the file passes them on."""
    nodes = [*ast.walk(ast.parse((INTERNALS / "__init__.py").read_text()))]
    names = {alias.asname or alias.name for x in nodes if isinstance(x, ast.ImportFrom) for alias in x.names}
    names |= {x.name for x in nodes if isinstance(x, ast.FunctionDef)}
    names -= {x.id for x in nodes if isinstance(x, ast.Name)}
    assert not {f"tracekern.torch_internals.{name}" for name in names} - imported(OUTSIDE)


def test_importing_the_package_leaves_the_slow_modules_alone():
    slow = {"torch._dynamo", "torch.distributed.tensor"}
    code = f"import sys, tracekern; print(sorted({slow} & sys.modules.keys()))"
    run = subprocess.run([sys.executable, "-c", code], cwd=PACKAGE.parent, capture_output=True, timeout=HUNG_SECONDS)
    assert run.stdout.strip() == b"[]", run.stderr
