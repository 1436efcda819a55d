"""Exit with an error if the modules of jaxsel form an import cycle, including function-level and typing imports."""

import sys
from graphlib import CycleError, TopologicalSorter

import grimp

graph = grimp.build_graph("jaxsel", cache_dir=None)
try:
    TopologicalSorter({module: graph.find_modules_directly_imported_by(module) for module in graph.modules}).prepare()
except CycleError as error:
    sys.exit(f"Import cycle: {' -> '.join(reversed(error.args[1]))}")
print(f"No import cycle among {len(graph.modules)} modules.")
