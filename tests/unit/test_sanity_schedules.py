"""Which schedules count as a mistake, with the stack's own schedulers."""
import importlib
from types import SimpleNamespace

import pytest
import torch

from harness import STACK
from mm_trainhooks.sanity.schedule import Schedule

WARM_UP = dict(type='LinearLR', start_factor=0.001, by_epoch=False, end=500)
# The length is a number of epochs of 100 iterations, or None for 1,000 iterations without epochs.
CASES = {'engine': [
    (12, [WARM_UP, dict(type='MultiStepLR', milestones=[8, 11])], None),
    (12, [WARM_UP], None),
    (12, [], None),
    (12, [dict(type='CosineAnnealingLR', T_max=2, eta_min=1.0)], None),
    (12, [dict(type='CosineAnnealingLR', T_max=6, end=6), dict(type='ConstantLR', begin=6)], None),
    (12, [dict(type='CosineAnnealingMomentum', T_max=2), dict(type='ExponentialLR', gamma=0.9)],
     None),
    (2, [WARM_UP], 'LinearLR ends after iteration 500, and training ends after iteration 200'),
    (36, [WARM_UP, dict(type='MultiStepLR', milestones=[8, 11])], 'last lowers the rate after '),
    (24, [dict(type='MultiStepLR', milestones=[16, 22], end=12)], 'before its first milestone'),
    (24, [dict(type='CosineAnnealingLR', T_max=12)], 'ends after epoch 12, and training ends af'),
    (None, [dict(type='PolyLR', by_epoch=False, end=4000)], 'still high at the end'),
    (None, [dict(type='MultiStepLR', milestones=[600, 900])], 'Set by_epoch=False'),
], 'legacy': [
    (12, dict(policy='Step', step=[8, 11], warmup='linear', warmup_iters=500), None),
    (12, dict(policy='Fixed', warmup='linear', warmup_iters=500), None),
    (12, dict(policy='Step', step=2), None),
    (12, dict(policy='CosineAnnealing', min_lr=0), None),
    (2, dict(policy='Fixed', warmup='linear', warmup_iters=5, warmup_by_epoch=True),
     'warm-up ends after epoch 5, and training ends after epoch 2'),
    (36, dict(policy='Step', step=[8, 11]), 'last lowers the rate after epoch 11'),
    (None, dict(policy='OneCycle', max_lr=0.1, total_steps=4000), 'still high at the end'),
    (None, dict(policy='Step', step=[600, 900], by_epoch=True), 'Set by_epoch=False'),
]}


def with_schedule(run, settings):
    """Returns the stack's recipe for this run."""
    module = importlib.import_module(f'mm_trainhooks.stacks.{STACK}.recipe')
    if STACK == 'legacy':
        from mmcv.runner import HOOKS
        settings = dict(settings)
        run.hooks = [HOOKS.get(f'{settings.pop("policy")}LrUpdaterHook')(**settings)]
        return module.LegacyRecipe(run)
    from mmengine.registry import PARAM_SCHEDULERS
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1, momentum=0.9)
    run.runner = SimpleNamespace(optim_wrapper=optimizer, param_schedulers=[
        PARAM_SCHEDULERS.build({**each, 'optimizer': optimizer}) for each in settings])
    return module.EngineRecipe(run)


@pytest.mark.parametrize('epochs, settings, words', CASES[STACK])
def test_a_schedule_is_compared_with_the_length_of_training(epochs, settings, words):
    run = SimpleNamespace(max_epochs=epochs, max_iters=100 * (epochs or 10),
                          loader=torch.utils.data.DataLoader([0]))
    recipe = with_schedule(run, settings)
    run.shared = lambda kind: recipe
    messages = list(Schedule(run, None).judge([]).values())
    assert len(messages) == (words is not None) and all(words in each for each in messages)
