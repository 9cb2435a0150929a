"""Assembles a checkpoint: the stack's ordinary one, plus our stamp in its `meta`."""
from __future__ import annotations

from typing import Any

from ..base.text import name_some
from ..checkpoints import format, rank_state
from ..checkpoints.format import Line, Stamp
from ..checkpoints.plain import DROP, Keys, to_plain
from ..checkpoints.reading import TRUST_VARIABLE
from ..checkpoints.weights import nonfinite, nonfinite_in
from ..data.cursor import Cursor
from ..data.datasets import DrawnIndices
from ..run.protocol import Run
from ..run.state import Checkpoint
from .geometry import Geometry
from .settings import Settings

CURSOR = 'cursor'


class NonFiniteError(ArithmeticError):
    """The weights are not worth saving."""


def _describe(keys: Keys, value: Any) -> str:
    return f'{keys[0]}{"".join(f"[{key!r}]" for key in keys[1:])} is a {type(value).__name__}'


class Collector:
    """Build it once the loader is final, and before any weights are loaded."""

    def __init__(self, run: Run, cursor: Cursor, line: Line) -> None:
        self._run = run
        self.cursor = cursor
        self.line = line
        self.geometry = Geometry.of(run.loader, run.ranks.size)
        self.infinite_by_design = set(nonfinite(run.model.state_dict()))
        # A runner built by hand has no config text in which a change would show.
        self.base_rates = sorted({
            (float(group.get('initial_lr', group.get('lr')) or 0),
             float(group.get('weight_decay') or 0))
            for optimizer in run.optimizers for group in optimizer.param_groups})
        self._drawn = DrawnIndices(run.loader.dataset)

    def owners(self) -> dict[str, Any]:
        """All that has state of its own on each rank, apart from the cursor."""
        return {**self._run.state.stateful(), 'drawn_indices': self._drawn,
                'zero_gradients': rank_state.ZeroGradients(self._run.model)}

    def check_owners(self) -> None:
        """Fail now, and not at the first save, over state that could not be loaded safely."""
        def refuse(keys: Keys, value: Any) -> None:
            raise TypeError(f'Cannot save state: {_describe(keys, value)}. A state_dict may hold '
                            'tensors, arrays, numbers, strings and containers of those.')

        rank_state.parts_of(self.owners(), refuse)

    def _keep_with_warning(self, keys: Keys, value: Any) -> Any:
        self._run.warn_once(repr(keys), f'{_describe(keys, value)}, which is saved as a pickle: to '
                                        f'resume, {TRUST_VARIABLE} must name the work dir.')
        return value

    def _unknown_in_stock_part(self, keys: Keys, value: Any) -> Any:
        # The config rebuilds functions, such as OneCycleLR's, and logs can do without an object.
        if callable(value) or keys[0] in ('message_hub', 'meta'):
            return DROP
        return self._keep_with_warning(keys, value)

    def _parts(self) -> rank_state.Parts:
        return rank_state.parts_of({**self.owners(), CURSOR: self.cursor},
                                   self._keep_with_warning)

    def _stamp(self, writer: str, ranks: Any, **more: Any) -> dict[str, Any]:
        run, seeds = self._run, self.cursor.seeds
        return Stamp(
            writer, run.position, self.line, seeds.seed, seeds.steps_differ_by_rank,
            exact=run.shared(Settings).exact, by_epoch=run.by_epoch, max_epochs=run.max_epochs,
            max_iters=run.max_iters, base_rates=self.base_rates, geometry=self.geometry._asdict(),
            gradients_pending=run.gradients_pending, ranks=ranks, **more).stored()

    def collect(self, ended: str | None = None) -> Checkpoint | None:
        """Every rank calls; rank 0 gets it. Tensors are live; all else is a copy."""
        run = self._run
        stock = run.state.collect()
        ranks = rank_state.gather(run.ranks, self._parts(), lambda: rank_state.module_parts(
            run.state.modules(), self._keep_with_warning))
        if not run.ranks.is_main:
            return None
        stock['meta'].pop(format.KEY, None)
        checkpoint, conversions = to_plain(stock, self._unknown_in_stock_part)
        checkpoint['meta'].update(run.position._asdict())
        checkpoint['meta'][format.KEY] = self._stamp(
            format.KEY, ranks, validation_pending=run.validation_pending, ended=ended,
            conversions=conversions)
        return checkpoint

    def finish(self, checkpoint: Checkpoint) -> Checkpoint:
        """The slow last touches, for any thread. Raises NonFiniteError."""
        names = nonfinite_in(checkpoint, self.infinite_by_design)
        if names:
            raise NonFiniteError(f'these weights are not finite: {name_some(names)}')
        if self._run.state.meta_is_json:
            stamp = checkpoint['meta'][format.KEY]
            stamp['ranks'] = rank_state.as_text(stamp['ranks'])
        return checkpoint

    def stamp_stock(self, meta: dict[str, Any]) -> bool:
        """Rank 0 alone. True if the file lacks state, so that one of ours should follow it."""
        run = self._run
        lacks_state = run.gradients_pending or run.ranks.size > 1 or (
            not run.state.stock_saves_are_whole)
        stopgap = lacks_state and run.shared(Settings).automatic
        # Text, because stock files are loaded by tools that expect little of `meta`.
        meta[format.KEY] = self._stamp('stock', rank_state.as_text([self._parts()]),
                                       stopgap=stopgap)
        return stopgap
