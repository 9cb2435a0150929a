"""Sums a profiler's events by operator, in the same terms for every version of torch."""
from __future__ import annotations

from typing import Any, Dict, Iterable

from ...base import arguments, units

# For each name: `count`, times in seconds, memory in bytes.
Operators = Dict[str, Dict[str, float]]

LABEL = 'phase: '
PART_LABEL = 'part: '
STEP_LABEL = 'ProfilerStep'
_NO_OPERATORS = (LABEL, STEP_LABEL, '[memory]', 'enumerate(DataLoader)')
_COLUMNS = {
    'self_device_time_total': 'self GPU', 'device_time_total': 'GPU total',
    'self_cpu_time_total': 'self CPU', 'cpu_time_total': 'CPU total',
    'self_device_memory_usage': 'self GPU mem', 'device_memory_usage': 'GPU mem',
    'self_cpu_memory_usage': 'self CPU mem', 'cpu_memory_usage': 'CPU mem',
}
_PER_CALL = ('cpu_time', 'device_time')
_LONGEST_NAME = 60


def sort_key(value: Any) -> str | None:
    """torch 2.4 renamed `cuda` to `device` in these; either will do."""
    if value is None:
        return None
    keys = (*_COLUMNS, *_PER_CALL, 'count')
    spellings = dict.fromkeys((*keys, *(key.replace('device', 'cuda') for key in keys)))
    return arguments.choice('sort_by', value, list(spellings)).replace('cuda', 'device')


def is_operator(event: Any) -> bool:
    """Kernels are left out, since their time is in the operator that launched them."""
    return (event.device_type.name == 'CPU' and not getattr(event, 'is_python_function', False)
            and not event.name.startswith(_NO_OPERATORS))


def total(events: Iterable[Any]) -> Operators:
    operators: Operators = {}
    for event in events:
        sums = operators.setdefault(event.name, dict.fromkeys(('count', *_COLUMNS), 0))
        sums['count'] += 1
        for key in _COLUMNS:
            value = getattr(event, key if hasattr(event, key) else key.replace('device', 'cuda'))
            sums[key] += value / 1e6 if 'time' in key else value
    return operators


def without_parts(operators: Operators) -> Operators:
    return {name: values for name, values in operators.items() if not name.startswith(PART_LABEL)}


def mean(steps: list[Operators]) -> Operators:
    operators: Operators = {}
    for step in steps:
        for name, values in step.items():
            sums = operators.setdefault(name, dict.fromkeys(values, 0))
            for key, value in values.items():
                sums[key] += value / len(steps)
    return operators


def on_device(operators: Operators) -> bool:
    return any(values['self_device_time_total'] for values in operators.values())


def ranked(operators: Operators, sort_by: str | None) -> tuple[str, list[str]]:
    """The key that applies here, and the names in its order."""
    key = sort_by or 'self_device_time_total'
    if not on_device(operators):
        key = key.replace('device', 'cpu')

    def weight(name: str) -> float:
        values = operators[name]
        return values[f'{key}_total'] / values['count'] if key in _PER_CALL else values[key]

    return key, sorted(operators, key=weight, reverse=True)


def table(title: str, operators: Operators, sort_by: str | None, row_limit: int) -> str:
    key, names = ranked(operators, sort_by)
    device = on_device(operators)
    columns = [column for column in _COLUMNS if device or 'device' not in column]
    rows = [['operator', *map(_COLUMNS.__getitem__, columns), 'calls']]
    for name in names if row_limit < 0 else names[:row_limit]:
        values = operators[name]
        rows.append([name if len(name) <= _LONGEST_NAME else f'{name[:_LONGEST_NAME - 3]}...',
                     *((units.interval if 'time' in column else units.size)(values[column])
                       for column in columns), units.number(values['count'])])
    return f'{title}, by {key}:\n{units.table(rows)}'
