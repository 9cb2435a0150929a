"""Builds the training loader again, when the first one has already drawn random numbers."""
from __future__ import annotations

import copy
from typing import Any

from ...base import torch_internals
from ...data import stock_samplers
from ...data.seeding import generators_kept
from . import internals


class _SharingDataset(dict):
    """`build_dataloader` deep-copies its config, which here holds a built dataset."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return {key: value if key == 'dataset' else copy.deepcopy(value)
                for key, value in self.items()}


def _config(runner: Any) -> dict[str, Any] | None:
    config = internals.train_loader_config(runner)
    return dict(config) if isinstance(config, dict) else None


def _build(runner: Any, config: dict[str, Any]) -> None:
    if not isinstance(config.get('dataset'), dict):
        config = _SharingDataset(config)
    diff_rank_seed = internals.randomness(runner).get('diff_rank_seed', False)
    runner.train_loop.dataloader = runner.build_dataloader(config, runner.seed, diff_rank_seed)


def stop_early_workers(loop: Any) -> None:
    """IterBasedTrainLoop starts its workers, and draws from the sampler, in its constructor."""
    torch_internals.stop_workers(internals.running_iterator(loop))
    torch_internals.drop_persistent_workers(loop.dataloader)


def rewind_sampler(runner: Any) -> None:
    loader, config = runner.train_dataloader, _config(runner)
    samplers = stock_samplers.chain(loader)
    if stock_samplers.endless(samplers):
        stock_samplers.seek_endless(samplers, 0)
    elif stock_samplers.once_through(samplers) or config is None:
        stock_samplers.empty_buckets(samplers)
    else:
        config.pop('num_batch_per_epoch', None)  # the dataset is already cut to it
        if isinstance(config.get('sampler'), dict) and isinstance(
                getattr(samplers[-1], 'seed', None), int):
            config['sampler'] = {**config['sampler'], 'seed': samplers[-1].seed}
        with generators_kept():
            _build(runner, {**config, 'dataset': loader.dataset})


def rebuild_under_seed(runner: Any, seed: int) -> bool:
    """Repeat what the runner did since it was seeded. False if the config doesn't say how.

    With `seed=None` each launch draws another seed, and has built its dataset under that one.
    """
    randomness = internals.randomness(runner)
    randomness['seed'] = seed
    runner.set_randomness(**randomness)
    config = _config(runner)
    if config is None:
        return False
    if isinstance(runner.cfg.get('model'), dict):
        runner.build_model(copy.deepcopy(runner.cfg.model))  # only for the numbers that it draws
    _build(runner, config)
    return isinstance(config.get('dataset'), dict)
