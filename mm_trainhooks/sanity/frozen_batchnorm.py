"""Finds BatchNorm layers that were frozen, and that a call of `train()` has unfrozen."""
from __future__ import annotations

from typing import Any

import torch

from ..base.text import name_some
from ..checkpoints.weights import unwrapped_modules
from . import internals
from .check import Check

_CAUSES = {'start': "were frozen, but the runner's call of train() has put them into training mode",
           'validation': ('were in eval mode before the validation or the end of the epoch, and '
                          'in training mode after it')}


def _has_frozen_weights(layer: torch.nn.Module) -> bool:
    return not any(each.requires_grad for each in layer.parameters())


class FrozenBatchNorm(Check):
    """The evidence is that the running mean of such a layer moves in the next step."""

    name = 'frozen_batchnorm'

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._validations = 0
        self._found_before = any((each['check'], each['subject']) == (self.name, 'validation')
                                 for each in self.launch.stored['findings'])
        self._means: dict[str, torch.Tensor] = {}
        modules = unwrapped_modules(self.run.model)
        in_eval_mode = {*self.launch.in_eval_mode, *(
            each for each in modules.values() if self.run.model.training and not each.training)}
        # A whole network in eval mode is how some libraries return it, also for fine-tuning.
        self._watch('start', {name: layer for name, layer in modules.items()
                              if layer in in_eval_mode and (
                                  _has_frozen_weights(layer)
                                  or modules[name.rpartition('.')[0]] not in in_eval_mode)})

    @property
    def is_sure(self) -> bool:
        return not self._subject and (self._validations > 0 or not self._found_before)

    def _watch(self, subject: str, layers: dict[str, torch.nn.Module]) -> None:
        """Until the next step is over."""
        self._subject = subject
        self._layers = {name: (layer, _has_frozen_weights(layer)) for name, layer in layers.items()
                        if internals.is_batch_norm(layer)}

    def on_validation_begin(self) -> None:
        if self._subject or not self.run.model.training:
            return
        # A recipe may unfreeze the statistics in a later epoch. A mistake shows at once.
        is_first = not self._validations and (not self.launch.first or self._found_before)
        self._validations += 1
        self._watch('validation', {
            name: layer for name, layer in unwrapped_modules(self.run.model).items()
            if not layer.training and (is_first or _has_frozen_weights(layer))})

    def on_epoch_end(self) -> None:
        """The next epoch begins with `train()`, also if there is no validation."""
        self.on_validation_begin()

    def on_train_step(self) -> None:
        if self._layers:  # a hook that also unfreezes the weights means it
            self._means = {name: layer.get_buffer('running_mean').clone()
                           for name, (layer, had_frozen_weights) in self._layers.items()
                           if layer.training and had_frozen_weights <= _has_frozen_weights(layer)}

    def on_step_outputs(self) -> None:
        if not self._subject:
            return
        moved = [name for name, mean in self._means.items()
                 if not torch.equal(mean, self._layers[name][0].get_buffer('running_mean'))]
        if moved:
            self.found[self._subject] = (
                f'These BatchNorm layers {_CAUSES[self._subject]}: {name_some(moved)}. Their '
                "statistics now change with every batch. Override the model's train() so that it "
                'puts them back into eval mode, as norm_eval=True does.')
        self.has_news, self._means = True, {}
        self._watch('', {})
