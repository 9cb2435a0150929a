import ast
from pathlib import Path

import mm_trainhooks

PACKAGE = Path(mm_trainhooks.__file__).parent
LAYERS = {'cli': 5, 'stacks': 4, 'hooks': 3, 'lifecycle': 2,
          'stopping': 1, 'data': 1, 'checkpoints': 1, 'diagnosis': 1}
OPENMMLAB = ('mmengine', 'mmcv', 'mmdet', 'mmdet3d')


def imports():
    """(the file, its top folder, what it imports), with relative imports as mm_trainhooks.X."""
    for folder in LAYERS:
        for path in (PACKAGE / folder).rglob('*.py'):
            package = path.relative_to(PACKAGE.parent).parts[:-1]
            for node in ast.walk(ast.parse(path.read_text(encoding='utf-8'))):
                if isinstance(node, ast.Import):
                    yield from ((path, folder, alias.name.split('.')) for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    base = list(package[:len(package) - node.level + 1] if node.level else ())
                    base += node.module.split('.') if node.module else []
                    yield from ((path, folder, [*base, alias.name]) for alias in node.names)


def test_only_stacks_imports_openmmlab():
    assert {folder for _, folder, name in imports() if name[0] in OPENMMLAB} == {'stacks'}


def test_imports_point_one_way():
    assert not [(path.name, name) for path, folder, name in imports()
                if name[0] == 'mm_trainhooks' and LAYERS.get(name[1], 0) > LAYERS[folder]]
