"""Assembles a checkpoint: the stack's ordinary one, plus our stamp in its `meta`."""
from __future__ import annotations

import inspect
import itertools
import uuid
from typing import Any, Callable

from ..base import units
from ..base.devices import gpu_name
from ..base.patching import patched_names
from ..base.text import name_some
from ..checkpoints import format, live, objects, rank_state
from ..checkpoints.format import ResumeMeta
from ..checkpoints.late_keys import LateKeys
from ..checkpoints.plain import DROP, Keys, on_device, to_plain
from ..checkpoints.reading import TRUST_VARIABLE
from ..checkpoints.store import Owner
from ..checkpoints.weights import buffer_slots, nonfinite_in
from ..data import sample_order
from ..data.cursor import Cursor
from ..data.datasets import DrawnIndices
from ..run.protocol import Run
from ..run.state import Checkpoint
from .check.checker import ResumeCheck
from .choosing import infinite_by_design
from .geometry import Geometry
from .observed.carrier import AttributeSaver
from .observed.observer import Observer
from .settings import Settings
from .switches import Switches

CURSOR, SWITCHES, LATE_KEYS = 'cursor', 'switches', 'late_keys'
# The stacks load these to the right device by themselves.
STOCK_KEYS = ('meta', 'state_dict', 'ema_state_dict', 'optimizer', 'param_schedulers', format.KEY)
_MOST_BYTES_IN_A_STOCK_FILE = 2**20
_SAMPLE_ORDER = '_mm_trainhooks_sample_order'


class NonFiniteError(ArithmeticError):
    """The weights are not worth saving."""


def _describe(keys: Keys, value: Any) -> str:
    return f'{keys[0]}{"".join(f"[{key!r}]" for key in keys[1:])} is a {type(value).__name__}'


class Collector:
    """Build it once the loader is final, and before any weights are loaded."""

    late_keys: LateKeys

    def __init__(self, run: Run, cursor: Cursor, owner: Owner, launch_seed: int) -> None:
        self._run = run
        self.cursor = cursor
        self.line, self._run_id = owner.line, owner.run
        self.launch_seed = launch_seed
        self.infinite_by_design = infinite_by_design(run)
        # A runner built by hand has no config text in which a change would show.
        self.base_rates = sorted({
            (float(group.get('initial_lr', group.get('lr')) or 0),
             float(group.get('weight_decay') or 0))
            for optimizer in run.optimizers for group in optimizer.param_groups})
        self._drawn = DrawnIndices(run.loader.dataset)
        # As the dataset was built. Hooks may have changed it by a second call of train().
        if _SAMPLE_ORDER not in vars(run.runner):
            setattr(run.runner, _SAMPLE_ORDER,
                    sample_order.fingerprint(run.loader.dataset) if run.ranks.is_main else {})
        self.sample_order: sample_order.Fingerprint = getattr(run.runner, _SAMPLE_ORDER)
        self._launch = run.ranks.share(uuid.uuid4().hex[:8])
        self.check = ResumeCheck(run, owner.run, self._launch)
        settings = run.shared(Settings)
        self.observer = Observer(run)
        self.carrier = AttributeSaver(run, self.observer, settings.carry, settings.forget)
        self.switches = Switches(run, self.observer, self.carrier, settings.forget)
        self._buffers: set[str] = set()
        self._gaps: list[str] = []
        self._told_what_is_carried = False
        self._told_of_the_launch: set[str] = set()

    @property
    def geometry(self) -> Geometry:
        return Geometry.of(self._run.loader, self._run.ranks.size)

    def begin_observing(self) -> None:
        """Call this once the hooks have set themselves up."""
        self.observer.begin()
        self.switches.watch()
        self._run.listen(self.carrier)

    def owners(self) -> dict[str, Any]:
        """All that has state of its own on each rank, apart from the cursor."""
        if self._drawn.dataset is not self._run.loader.dataset:  # a switch has replaced it
            self._drawn = DrawnIndices(self._run.loader.dataset)
        return {**self._run.state.stateful(), **self._run.parts, 'drawn_indices': self._drawn,
                'zero_gradients': rank_state.ZeroGradients(self._run.model),
                'frozen_gradients': rank_state.ZeroGradients(self._run.model, frozen=True)}

    def check_owners(self) -> None:
        """Fail now, and not at the first save, over state that could not be loaded safely."""
        def refuse(keys: Keys, value: Any) -> None:
            raise TypeError(f'Cannot save state: {_describe(keys, value)}. A state_dict may hold '
                            'tensors, arrays, numbers, strings and containers of those.')

        self._declared_parts(refuse)

    def _declared_parts(self, unknown: Callable[[Keys, Any], Any]) -> rank_state.Parts:
        def substitute(keys: Keys, value: Any) -> Any:
            if inspect.ismethod(value) and value.__name__ in patched_names(value.__self__):
                return DROP  # the state is a hook's whole `__dict__`, with a patch of ours
            return live.MARK if live.belongs_to_the_launch(self._run, value) else unknown(
                keys, value)

        return rank_state.parts_of(self.owners(), substitute)

    def _keep_with_warning(self, keys: Keys, value: Any) -> Any:
        self._run.warn_once(repr(keys), f'{_describe(keys, value)}, which is saved as a pickle: to '
                                        f'resume, {TRUST_VARIABLE} must name the work dir.')
        return value

    def _unknown_in_stock_part(self, keys: Keys, value: Any) -> Any:
        # The config rebuilds functions, such as OneCycleLR's, and the dataset's meta.
        if callable(value) or keys[0] == 'meta':
            return DROP
        if keys[0] == 'param_schedulers' and live.belongs_to_the_launch(self._run, value):
            # An attribute that is left out stays as it is, also when stock tools resume.
            return DROP if [type(key) for key in keys[-2:]] == [int, str] else live.MARK
        if keys[0] == 'message_hub':
            try:
                return objects.pack_object(keys, value)
            except (TypeError, RecursionError):
                self._gaps.append(f'{_describe(keys, value)}, which cannot be saved')
                return DROP
        return self._keep_with_warning(keys, value)

    def _parts(self) -> rank_state.Parts:
        keep = self._keep_with_warning
        return {**self._declared_parts(keep),
                **rank_state.parts_of({CURSOR: self.cursor, SWITCHES: self.switches}, keep),
                LATE_KEYS: rank_state.part_of(self.late_keys.note(self._run.model), LATE_KEYS,
                                              keep)}

    def _observed_parts(self) -> rank_state.Parts:
        if not self.observer.began:
            return {}
        parts = {name: rank_state.part_of(value, name, self._keep_with_warning)
                 for name, value in self.carrier.collect().items()}
        self._gaps += [*self.switches.gaps, *self.carrier.gaps]
        left = [name for name in self.carrier.of_the_launch if name not in self._told_of_the_launch]
        if left:
            self._told_of_the_launch.update(left)
            self._run.say('Checkpoints leave out what was taken for a time, a path, a handle, a '
                          f'secret or the predictions of this launch: {name_some(left, 12)}.')
        if self.carrier.carried and not self._told_what_is_carried:
            self._told_what_is_carried = True
            self._run.say(f'Checkpoints also carry {units.size(self.carrier.size)} that training '
                          f'changed: {name_some(self.carrier.carried, 12)}.')
        return parts

    def _stamp(self, writer: str, ranks: Any, **more: Any) -> dict[str, Any]:
        run, seeds = self._run, self.cursor.seeds
        return ResumeMeta(
            writer, run.position, self.line, seeds.seed, seeds.steps_differ_by_rank,
            exact=run.shared(Settings).exact, by_epoch=run.by_epoch, max_epochs=run.max_epochs,
            max_iters=run.max_iters, base_rates=self.base_rates, geometry=self.geometry._asdict(),
            gpu=gpu_name(run.device), run=self._run_id, launch_seed=self.launch_seed,
            launch=self._launch, sample_order=self.sample_order,
            passed_over=run.shared(Settings).rewind.passed_over,
            gradients_pending=run.gradients_pending, ranks=ranks, **more).stored()

    def collect(self, ended: str | None = None) -> Checkpoint | None:
        """Every rank calls; rank 0 gets it. Tensors are live; all else is a copy."""
        run = self._run
        self.check.record_next_steps()
        stock, self._buffers = run.state.collect(), set(buffer_slots(run.model))
        ranks = rank_state.gather(run.ranks, self._parts(), lambda: rank_state.module_parts(
            run.state.modules(), self._keep_with_warning))
        observed = self._observed_parts()
        observed_ranks = rank_state.gather(run.ranks, observed) if observed else None
        gaps, self._gaps = run.ranks.gather(self._gaps), []
        if not run.ranks.is_main:
            return None
        stock['meta'].pop(format.KEY, None)
        checkpoint, conversions = to_plain(stock, self._unknown_in_stock_part)
        checkpoint['meta'].update(run.position._asdict())
        checkpoint['meta'][format.KEY] = self._stamp(
            format.KEY, ranks, validation_pending=run.validation_pending, ended=ended,
            conversions=conversions, observed='apart' if observed else None,
            on_device={key: on_device(value) for key, value in checkpoint.items()
                       if key not in STOCK_KEYS})
        if observed:  # not in `meta`, which is read often, and on MMCV 1.x is text
            checkpoint[format.KEY] = observed_ranks
        run.not_exact(*itertools.chain(*gaps, self._gaps))
        return checkpoint

    def finish(self, checkpoint: Checkpoint) -> Checkpoint:
        """The slow last touches, for any thread. Raises NonFiniteError."""
        names = nonfinite_in(checkpoint, self.infinite_by_design)
        weights = [name for name in names if name not in self._buffers]
        if weights:
            raise NonFiniteError(f'these weights are not finite: {name_some(weights)}')
        if names:
            self._run.warn_once('buffers', (
                f'These buffers are not finite: {name_some(names)}. They are saved as they are. '
                'Training may not read them, but validation does. RecoveryHook prevents this.'))
        if self._run.state.meta_is_json:
            stamp = checkpoint['meta'][format.KEY]
            stamp['ranks'] = rank_state.as_text(stamp['ranks'])
        return checkpoint

    def stamp_stock(self, meta: dict[str, Any]) -> bool:
        """Rank 0 alone. True if the file lacks state, so that one of ours should follow it."""
        run = self._run
        observed = self._observed_parts()
        too_large = self.carrier.size > _MOST_BYTES_IN_A_STOCK_FILE
        run.not_exact(*self._gaps)
        parts = {**self._parts(), **({} if too_large else observed)}
        lacks_state = run.gradients_pending or run.ranks.size > 1 or too_large or (
            not run.state.stock_saves_are_whole)
        automatic = run.shared(Settings).automatic
        # In a validation some hooks have yet to see the scores, but ours was begun just before it.
        stopgap = automatic and (lacks_state or run.validating)
        if not lacks_state:
            self.check.record_next_steps()
        # Text, because stock files are loaded by tools that expect little of `meta`.
        meta[format.KEY] = self._stamp(
            'stock', rank_state.as_text([parts]), stopgap=stopgap,
            observed='left out' if too_large else 'in ranks' if observed else None)
        return automatic and lacks_state
