"""No files import each other in a circle. Imports inside functions, and those only for types, count too."""

import graphlib

import grimp


def test_no_files_import_each_other_in_a_circle():
    graph = grimp.build_graph("kvproof", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) - {module} for module in graph.modules}
    assert "kvproof.matrix.worker" in imports["kvproof.matrix.plugin"]  # which only a function imports
    graphlib.TopologicalSorter(imports).prepare()  # raises CycleError, which names the files
