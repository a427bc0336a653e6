"""Imports run down the layers and make no cycle, wherever in a file they stand."""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import contim_ppl
import contim_ppl.inference

PACKAGE = "contim_ppl"
LAYERS = [  # lowest first; "" holds the top-level modules
    "support",
    "data",
    "data.io",
    "building",
    "likelihood",
    "cumulants",
    "distributions",
    "results",
    "inspection",
    "forecasting",
    "",
    "inference.tracing",
    "inference.blocks",
    "inference.assembly",
    "inference.variational",
    "inference.sampling",
]


def read_sources():
    """Each module's text by its name within the package, as in "data.edges" or "data.__init__"."""
    files = {}
    for package, prefix in [(contim_ppl, ""), (contim_ppl.inference, "inference")]:
        folder = Path(package.__file__).parent  # as installed, where there may be no checkout
        files |= {Path(prefix, path.relative_to(folder)): path for path in folder.rglob("*.py")}
    return {".".join(name.with_suffix("").parts): p.read_text("utf-8") for name, p in files.items()}


def imported_names(module, source):
    """The full name of all that a module imports: also in functions, and by `import_module`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [PACKAGE, *module.split(".")][: -node.level] if node.level else []
            for alias in node.names:
                yield ".".join(filter(None, [*base, node.module, alias.name]))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            name = ast.literal_eval(node.args[0])  # a computed name could not be checked
            assert not name.startswith("."), f"{module} must give import_module a full name."
            yield name


def import_graph(sources):
    """For each module, those of the package that it imports."""
    graph = {module: set() for module in sources}
    for module, source in sources.items():
        for name in imported_names(module, source):
            package, *parts = name.split(".")
            if package == PACKAGE:
                heads = [parts[:stop] for stop in range(len(parts), -1, -1)]
                names = (".".join(head + tail) for head in heads for tail in ([], ["__init__"]))
                graph[module].add(next(name for name in names if name in sources))
    return graph


def layer_of(module):
    folder = module.rpartition(".")[0]
    within = [layer for layer in LAYERS if f"{folder}.".startswith(f"{layer}.")]
    assert within, f"{module} is in no layer. Add its folder to LAYERS."
    return LAYERS.index(max(within, key=len))


def upward_imports(graph):
    pairs = ((module, other) for module in graph for other in graph[module])
    return sorted(pair for pair in pairs if layer_of(pair[0]) < layer_of(pair[1]))


def cycle_in(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return set(error.args[1])
    return set()


@pytest.fixture(scope="module")
def sources():
    return read_sources()


@pytest.fixture(scope="module")
def graph(sources):
    return import_graph(sources)


def test_imports_run_down_the_layers(graph):
    assert "data.edges" in graph["data.io.readers"]
    assert upward_imports(graph) == []


def test_no_modules_import_each_other(graph):
    assert cycle_in(graph) == set()


def test_no_module_goes_through_the_public_names(graph):
    """Those load on first use, and would hide from the tests above what is imported."""
    assert [module for module in graph if "__init__" in graph[module]] == []


@pytest.mark.parametrize(
    "line",
    [
        "import contim_ppl.data.io.readers",
        "from contim_ppl.data.io import readers",
        "from .io.readers import read_edges",
        "def later():\n    from contim_ppl.data.io.readers import read_edges",
        "if TYPE_CHECKING:\n    from contim_ppl.data.io.readers import Column",
        "importlib.import_module('contim_ppl.data.io.readers')",
    ],
)
def test_a_container_that_imports_a_reader_is_caught(sources, line):
    readers = {"data.io.readers": "from contim_ppl.data.edges import EdgeEvents"}
    graph = import_graph(dict.fromkeys(sources, "") | readers | {"data.edges": line})
    assert upward_imports(graph) == [("data.edges", "data.io.readers")]
    assert cycle_in(graph) == {"data.edges", "data.io.readers"}


def test_a_long_cycle_within_one_layer_is_caught(graph):
    graph = graph | {"data.messages": {"data.streams"}}
    assert upward_imports(graph) == []
    assert {"data.messages", "data.streams"} <= cycle_in(graph)
