"""The profile names the lines that read a tensor's values, with a count for each."""
import inspect
import sys
from types import SimpleNamespace

import torch

from harness import Job, toy
from mm_trainhooks import cli
from mm_trainhooks.timing.profiler import waits
from mm_trainhooks.timing.report.history import History
from mm_trainhooks.timing.report.verdict import findings

HOOKS = [dict(type='IterationTimer'), dict(type='RuntimeProfilerV2', wait=2, active=1)]
ONE_EPOCH = dict(epochs=1, samples=24, validate=False, stock_checkpoints=None)


def half(value):
    return value / 2


def get_targets(x):
    values, index = x.flatten()[:30], torch.tensor(1)
    out = torch.zeros(30)
    for number, value in enumerate(values):
        out[number] = half(value).item() + value.item() + float(value)  # 90
        if value > 0 or number < 0:  # 30
            out[number] = 1
    for _ in range(7):
        [10, 20][index]  # 7
    values[values > 0], values.nonzero()  # 2
    return out


class Reading(toy.Net):
    def forward(self, x, y):
        get_targets(x)
        return super().forward(x, y)


def reading(folder):
    return Job(folder, net=f'{__name__}.Reading', hooks=HOOKS, **ONE_EPOCH)


def expected():
    lines, first = inspect.getsourcelines(get_targets)
    return {first + offset: int(line.rpartition('# ')[2]) for offset, line in enumerate(lines)
            if '  # ' in line}


def test_each_kind_of_read_is_counted_on_its_line(tmp_path, capsys):
    def debugger(frame, event, argument):
        return None

    def train_under_a_debugger(runner, train):
        sys.settrace(debugger)
        train()
        assert sys.gettrace() is debugger

    job = reading(tmp_path)
    log = job.launch(drive=train_under_a_debugger).log
    history = History(job.work_dir)
    lines = [line for line in history.waits['lines'] if line['function'] == 'get_targets']
    assert {line['line']: line['count'] for line in lines} == expected()
    assert lines[0]['callers'][0] == 'forward' and lines[0]['source'].startswith('out[number]')
    worst = f'test_device_waits.py:{min(expected())}'
    assert f'{worst}, in get_targets' in log
    advice, = (each.advice for each in findings(history) if each.culprit == 'waits')
    assert f'{worst}`, with 90 of them' in advice and 'forward > get_targets' in advice
    assert cli.main(['report', str(job.work_dir)]) == 0
    assert f'{worst}, in get_targets' in capsys.readouterr().out
    assert 'if value &gt; 0 or number &lt; 0' in (job.work_dir / 'report.html').read_text('utf-8')
    job.assert_same_as_uninterrupted(hooks=[])


def test_reads_that_follow_each_other_within_a_microsecond_are_all_counted():
    values = [torch.ones(())] * 5000
    counter = waits.WaitCounter(SimpleNamespace(device=torch.device('cpu'),
                                                ranks=SimpleNamespace(size=1)))
    try:
        (lambda: sum(map(torch.Tensor.item, values)))()
    finally:
        counter.stop()
    assert counter.result()['total'] == len(values)


def test_a_step_with_too_many_lines_is_counted_in_part_and_few_waits_get_no_verdict(
        tmp_path, monkeypatch):
    monkeypatch.setattr(waits, '_MOST_MARKS', 100)
    job = reading(tmp_path)
    assert 'Waits for the device: at least ' in job.launch().log
    history = History(job.work_dir)
    assert 0 < history.waits['total'] < 100
    assert 'waits' not in [each.culprit for each in findings(history)]
