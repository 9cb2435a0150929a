"""Watches one call of a hook. Inside a step that must cost next to nothing."""
from __future__ import annotations

import operator
from collections import deque
from typing import Any, Callable

import torch

from ...base import torch_internals
from ...base.attributes import ATOMS
from ...base.bytecode import own_code
from ...run.protocol import Run
from .holders import GONE
from .launch_values import is_handle
from .observer import Call, Observer
from .snapshot import Keyed, Slot
from .values import Encoder, UnsaveableError

GROUPS = "the optimizer's groups"
_MOST_ITEMS_AT_A_GLANCE = 50
_MOST_BYTES_IN_DATA = 32 * 2**20


def _differs(old: Any, new: Any) -> bool:
    return old is not new and (type(old) not in ATOMS or type(old) is not type(new) or old != new)


class Watcher:
    def __init__(self, run: Run, observer: Observer) -> None:
        self._run, self._observer = run, observer
        self._cells: dict[str, tuple[int, list[tuple[str, str | None, Any]]]] = {}
        self._weights: tuple[int, list[torch.Tensor], list[Any]] = (-1, [], [])

    def between_steps(self, path: str, call: Callable[[], None]) -> Call:
        self._observer.look()
        assembly, training = self._assembly(), self._training()
        call()
        return self._judge(self._observer.look(path), assembly, training)

    def inside_a_step(self, path: str, hook: Any, call: Callable[[], None]) -> Call | None:
        """After two steps, it looks closely only after a call that assigned something rare."""
        cells, observer = self._cells_of(path), self._observer
        copies, assembly = [cell.copy() for _, _, cell in cells], self._assembly()
        training = self._training() if self._may_flip_a_flag(path, hook) else None
        call()
        touched: list[Slot] = []
        for (owner, name, cell), old in zip(cells, copies):
            items = (old.values(), cell.values()) if isinstance(old, dict) else (old, cell)
            if len(old) != len(cell) or any(map(operator.is_not, *items)):
                touched += [(owner, name)] if name else [
                    (owner, key) for key in {**old, **cell}
                    if _differs(old.get(key, GONE), cell.get(key, GONE))
                    and observer.holder(owner).accepts(key)]
        touched = [slot for slot in touched
                   if slot not in observer.traces or not observer.traces[slot].busy]
        if not touched and assembly == self._assembly() and observer.steps >= 2:
            return None
        seen = self._judge(observer.look(path, touched), assembly, training)
        observer.note_assigned(touched)
        return seen

    def _cells_of(self, path: str) -> list[tuple[str, str | None, Any]]:
        """The attribute dicts and the short containers of the hook, the runner and the data."""
        observer = self._observer
        if self._cells.get(path, (None,))[0] != observer.looks:
            classes = observer.holder(path).kind.__mro__ if observer.has(path) else ()
            cells: list[tuple[str, str | None, Any]] = []
            for holder in (*observer.state.holders.values(), *observer.data.holders.values()):
                if not holder.is_module and type(holder.instance).__dictoffset__ and (
                        holder.lineage[-1].path in (path, 'data', *self._run.drivers)
                        or any(holder.instance is each for each in classes)):
                    cells += [(holder.path, None, vars(holder.instance)), *(
                        (holder.path, name, value) for name, value in holder.fields().items()
                        if type(value) in (dict, list, set, deque)
                        and len(value) <= _MOST_ITEMS_AT_A_GLANCE and not getattr(
                            observer.traces.get((holder.path, name)), 'busy', False))]
            self._cells[path] = observer.looks, cells
        return self._cells[path][1]

    def _may_flip_a_flag(self, path: str, hook: Any) -> bool:
        observer, fields, code = self._observer, vars(hook), own_code(type(hook))
        for name, start in observer.state.starts.get(path, {}).items():
            if type(start) is Keyed and bool in map(type, start.items.values()) and (
                    (path, name) not in observer.traces):
                return True
        for name in code.reassigned - code.counted - code.unread:
            trace = observer.traces.get((path, name))
            if name in code.compared and not (trace and trace.busy):
                return True
            if (fields.get(name, GONE) is trace.start if trace
                    else type(fields.get(name)) in (bool, type(None))):
                return True
        return observer.steps < 2

    def _assembly(self) -> dict[str, Any]:
        run = self._run
        return {'the loader': id(run.loader), 'the list of hooks': list(map(id, run.hooks)),
                'the optimizer': list(map(id, (*run.optimizers, *run.schedulers))),
                GROUPS: [len(group['params']) for each in run.optimizers
                         for group in each.param_groups]}

    def _training(self) -> tuple[Any, list[torch.Tensor]]:
        """Stands for the weights, the optimizers and the schedulers. It waits for no device."""
        run, observer = self._run, self._observer
        if self._weights[0] != observer.looks:
            self._weights = (observer.looks, [
                each for each in observer.state.model_tensors().values()
                if each.layout == torch.strided], list(run.model.modules()))
        _, weights, modules = self._weights
        settings = [*map(vars, run.schedulers), *(
            group for each in run.optimizers for group in each.param_groups)]
        with torch.no_grad():  # only the values show a write through `.data`
            norms = torch_internals.norms([each for each in weights if each.is_floating_point()])
        return ([(each.data_ptr(), torch_internals.version_of(each)) for each in weights],
                [each.training for each in modules], [len(each.state) for each in run.optimizers],
                [value for each in settings for value in each.values()
                 if type(value) in (int, float, tuple)]), norms

    def _judge(self, call: Call, assembly: dict[str, Any], training: Any) -> Call:
        now = self._assembly()
        call.rebuilt = [name for name in now if now[name] != assembly[name]]
        if call.flags and training is not None:
            facts, norms = self._training()
            call.trained = facts != training[0] or not all(map(torch.equal, norms, training[1]))
        return call

    def structure_in(self, call: Call) -> list[Slot]:
        """The layers, pipelines and the like that it made, which no file can hold."""
        observer, slots = self._observer, []
        for path, name in call.slots:
            snapshot, holder = observer.snapshot(path), observer.holder(path)
            encoder = Encoder(snapshot)
            try:
                encoder.encode(observer.value((path, name)))
                rebuilt = snapshot is observer.data and encoder.found.size > _MOST_BYTES_IN_DATA
            except Exception as error:
                cause = error.value if isinstance(error, UnsaveableError) else None
                rebuilt = not is_handle(cause) and not hasattr(type(cause), '__next__') and (
                    snapshot is observer.data or holder.lineage[-1].in_model
                    or isinstance(cause, (torch.nn.Module, torch.optim.Optimizer)))
            slots += [(path, name)] * rebuilt
        return slots
