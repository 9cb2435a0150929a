import ast
from pathlib import Path

import mm_trainhooks

PACKAGE = Path(mm_trainhooks.__file__).parent
# From the top down. The modules at the top level come first, since they only gather names.
LAYERS = ['__main__', 'legacy', 'registry', 'cli', '__init__', 'stacks', 'hooks', 'trials',
          'launching', 'sanity', 'validation', 'recovery', 'stopping', 'resume', 'gradients',
          'hangs', 'timing', 'logs', 'checkpoints', 'run', 'data', 'base']
OPENMMLAB = ('mmengine', 'mmcv', 'mmdet', 'mmdet3d')
FILES = {path.relative_to(PACKAGE).with_suffix('').parts: path for path in PACKAGE.rglob('*.py')
         if path.relative_to(PACKAGE).parts[0] != 'configs'}


def imports():
    """(a file, a dotted name that it imports anywhere, even for types alone), both as tuples."""
    for module, path in FILES.items():
        package = ('mm_trainhooks', *module[:-1])
        for node in ast.walk(ast.parse(path.read_text(encoding='utf-8'))):
            if isinstance(node, ast.Import):
                yield from ((module, tuple(alias.name.split('.'))) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[:len(package) - node.level + 1] if node.level else ()
                base += tuple(node.module.split('.')) if node.module else ()
                yield from ((module, (*base, alias.name)) for alias in node.names)


def own_imports():
    for module, (top, *name) in imports():
        if top == 'mm_trainhooks':
            candidates = [(*name[:length], *last) for length in range(len(name), -1, -1)
                          for last in ((), ('__init__',))]
            yield module, next(each for each in candidates if each in FILES)


def test_only_stacks_imports_openmmlab():
    assert {module[0] for module, name in imports() if name[0] in OPENMMLAB} == {'stacks'}


def test_imports_point_one_way():
    assert {module[0] for module in FILES} <= set(LAYERS)
    assert not [(module, target) for module, target in own_imports()
                if LAYERS.index(target[0]) < LAYERS.index(module[0])]


def test_no_file_is_in_a_circle_of_imports():
    edges = set(own_imports())
    while True:
        importers, imported = map(set, zip(*edges)) if edges else (set(), set())
        inner = {(one, other) for one, other in edges if one in imported and other in importers}
        if inner == edges:
            break
        edges = inner
    assert not edges
