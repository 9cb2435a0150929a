"""Every Python under `mm-trainhooks run` imports this as it starts, whatever its version.

It imports nothing of ours until a runner is about to train. Hence also the old syntax.
"""
import os
import sys

MYPY = False
if MYPY:
    from typing import Any  # noqa: F401 - for the type comments

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_WATCHED = '_mm_trainhooks_watched'


def _equip(stack, runner):
    # type: (str, Any) -> None
    __import__('mm_trainhooks.stacks.' + stack + '.attach', fromlist=['equip']).equip(runner)


def _when_built(kind, action):
    # type: (Any, Any) -> None
    import functools

    if _WATCHED in vars(kind):
        return
    build = kind.__init__

    @functools.wraps(build)
    def __init__(runner, *args, **kwargs):
        # type: (Any, *Any, **Any) -> None
        build(runner, *args, **kwargs)
        action(runner)

    kind.__init__ = __init__
    setattr(kind, _WATCHED, True)


def _equip_on_train(runner):
    # type: (Any) -> None
    """MMEngine's runner also evaluates, and a subclass may have a `train` of its own."""
    def train(*args, **kwargs):
        # type: (*Any, **Any) -> Any
        _equip('engine', runner)
        # It builds the dataset before any hook is called.
        with sys.modules['mm_trainhooks.stacks.attach'].telling_of_errors(runner):
            return type(runner).train(runner, *args, **kwargs)

    runner.train = train


def _watch_engine(module):
    # type: (Any) -> None
    for name in ('Runner', 'FlexibleRunner'):
        if hasattr(module, name):
            _when_built(getattr(module, name), _equip_on_train)


def _watch_legacy(module):
    # type: (Any) -> None
    """A cut-down copy of MMCV may not export the base class."""
    bases = set()
    for name, kind in list(vars(module).items()):
        if name.endswith('Runner') and isinstance(kind, type):
            bases.update([base for base in kind.__mro__ if 'call_hook' in vars(base)][-1:])
    for base in bases:
        _when_built(base, lambda runner: _equip('legacy', runner))


_WATCHERS = {'mmengine.runner': _watch_engine, 'mmcv.runner': _watch_legacy}


def watch_imported():
    # type: () -> None
    """Finds the runners of a process that did not start with this file."""
    for name, watch in _WATCHERS.items():
        if name in sys.modules:
            watch(sys.modules[name])


def _describe_error(error):
    # type: (Any) -> str
    """As in `base/text.py`, since importing the package may be what has failed."""
    earlier = error.__cause__ if error.__suppress_context__ else error.__context__
    errors = [error] if str(error) or earlier is None else [error, earlier]
    return ', after '.join(': '.join(filter(None, [type(each).__name__, str(each)]))
                           for each in errors)


def _report_crashes():
    # type: () -> None
    """Sends errors for `run`'s last line, since a script may fail before it has a runner."""
    show = sys.excepthook

    def excepthook(kind, error, trace):
        # type: (Any, Any, Any) -> None
        show(kind, error, trace)
        try:
            import json
            import time

            inbox = json.loads(os.environ['MM_TRAINHOOKS_RUN'])[1]
            name = 'crash.' + str(time.time_ns()) + '.' + str(os.getpid())
            with open(os.path.join(inbox, name), 'w', encoding='utf-8', errors='replace') as file:
                file.write(_describe_error(error)[:2000])
        except Exception:  # the traceback above is what matters
            pass

    sys.excepthook = excepthook


class _Finder:
    def find_spec(self, name, path=None, target=None):
        # type: (str, Any, Any) -> Any
        if name == 'mm_trainhooks':  # the launcher's own, even where none is installed
            from importlib.machinery import PathFinder
            return PathFinder.find_spec(name, [os.path.normpath(_FOLDER + '/../../..')])
        if name not in _WATCHERS:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path
                 if finder is not self and hasattr(finder, 'find_spec'))
        spec = next(filter(None, specs), None)  # type: Any
        if spec is not None and hasattr(spec.loader, 'exec_module'):
            execute = spec.loader.exec_module

            def exec_module(module):
                # type: (Any) -> None
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    _WATCHERS[name](module)

            spec.loader.exec_module = exec_module
        return spec


if __name__ == 'sitecustomize':
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    if sys.version_info >= (3, 8) and 'MM_TRAINHOOKS_RUN' in os.environ:  # noqa: UP036
        sys.meta_path.insert(0, _Finder())
        _report_crashes()
    # The user's own takes this one's place. If there is none, `site` ignores the ImportError.
    _kept = sys.modules.pop('sitecustomize')
    __import__('sitecustomize')
