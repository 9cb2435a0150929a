"""The one list of our hooks. It imports none of them, so commands can read it without torch."""
from __future__ import annotations

from typing import Any, NamedTuple, Sequence

GROUP = 'RecommendedHooks'


class Row(NamedTuple):
    module: str  # in `hooks/`
    recommended: bool = False
    resumes: bool = False  # with it, the same command goes on where the last launch stopped
    affects_weights: bool = False  # adding or editing it counts as a change of the experiment
    # The trials that keep it. A trial leaves out what would end it, resume or write beside the
    # real run, share memory with real jobs, or disturb what it measures.
    trials: tuple[str, ...] = ()


_BOTH = ('verify', 'profile')
HOOKS = {
    'AutoResumeHook': Row('auto_resume', recommended=True, resumes=True),
    'CheckpointLoader': Row('checkpoint_loader', affects_weights=True, trials=_BOTH),
    'CheckpointSaver': Row('checkpoint_saver', trials=('verify',)),
    'DataCacheOperator': Row('data_cache', trials=('profile',)),
    'GradChecker': Row('grad_checker', recommended=True, trials=_BOTH),
    'HangWatchdogHook': Row('hang_watchdog', recommended=True, trials=('profile',)),
    'InformationWriter': Row('information_writer', trials=_BOTH),
    'IterationTimer': Row('iteration_timer', recommended=True, trials=('verify',)),
    'PrefetchHook': Row('prefetch', trials=_BOTH),
    GROUP: Row('recommended'),
    'RecoveryHook': Row('recovery', resumes=True),
    'RuntimeProfiler': Row('runtime_profiler'),
    'RuntimeProfilerV2': Row('runtime_profiler_v2'),
    'SafeValidationHook': Row('safe_validation', recommended=True),
    'SamplerSkipIterationHook': Row('sampler_skip', affects_weights=True),
    'SanityCheckHook': Row('sanity_check', recommended=True, trials=('verify',)),
    'ShareAnnotationsHook': Row('share_annotations', trials=_BOTH),
}


def find(text: str) -> str | None:
    """Returns the name of the hook that a user means, in any case and with or without a prefix."""
    wanted = text.strip().rpartition('.')[2].lower()
    return next((name for name in HOOKS if name.lower() == wanted), None)


def recommended(exclude: Any = ()) -> list[str]:
    """Returns the names of the hooks that `RecommendedHooks(exclude)` stands for."""
    names = [name for name, row in HOOKS.items() if row.recommended]
    given = exclude if isinstance(exclude, (list, tuple, set)) else [exclude] if exclude else []
    words = [word.strip() for each in given
             for word in (each.__name__ if isinstance(each, type) else str(each)).split(',')]
    for word in filter(None, words):
        if find(word) not in names:
            raise ValueError(f'exclude={exclude!r} names {word!r}, which is not one of the '
                             f'recommended hooks; choose from {", ".join(names)}')
    return [name for name in names if name not in map(find, words)]


def implied(hooks: Sequence[tuple[str, Any]]) -> list[str]:
    """Returns the hooks that `RecommendedHooks` adds to these pairs of a name and its arguments."""
    listed = [name for name, _ in hooks]
    return list(dict.fromkeys(
        member for name, arguments in hooks if name == GROUP
        for member in recommended(arguments.get('exclude')) if member not in listed))
