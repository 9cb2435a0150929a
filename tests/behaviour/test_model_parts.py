"""Time and memory by module: a delay is blamed on the part that has it."""
import copy
import re

import pytest
import torch

from harness import STACK, Job, delays, toy
from mm_trainhooks import cli
from mm_trainhooks.timing import parts
from mm_trainhooks.timing.profiler.model_parts import is_compiled
from mm_trainhooks.timing.report.history import History
from mm_trainhooks.timing.report.verdict import findings

HOOKS = [dict(type='IterationTimer'), dict(type='RuntimeProfilerV2', wait=3, active=2)]
ONE_EPOCH = dict(epochs=1, validate=False, stock_checkpoints=None)


def detector(folder, delay='', checkpoint='', net='Detector', **options):
    return Job(folder, net=f'harness.delays.{net}', hooks=HOOKS, samples=32,
               env={'TOY_DELAY': delay, 'TOY_CHECKPOINT': checkpoint}, **{**ONE_EPOCH, **options})


def rows(job):
    return {row['name']: row for row in History(job.work_dir).parts}


@pytest.mark.long
@pytest.mark.parametrize('delay, checkpoint, ranks, name, passes', [
    ('backbone', '', 1, 'net.backbone', {'forward'}),
    ('neck backward', '', 1, 'net.neck', {'backward'}),
    ('assigner', '', 1, 'net.head.loss().assigner', {'forward'}),
    ('neck backward', 'reentrant', 2, 'net.neck', {'backward'}),
    ('neck', 'nonreentrant', 1, 'net.neck', {'forward', 'backward'})])  # it runs twice
def test_a_delay_is_blamed_on_its_part(tmp_path, monkeypatch, delay, checkpoint, ranks, name,
                                       passes):
    monkeypatch.setattr(delays, 'pause', lambda place, seconds=0, pause=delays.pause: pause(
        place, 0.15))
    job = detector(tmp_path, delay, checkpoint, ranks=ranks)
    job.options.samples = 24 * ranks
    log = job.launch().log
    history, row = History(job.work_dir), rows(job)[name]
    assert parts.dominant(history.parts) == row
    assert {each for each in ('forward', 'backward') if row[each] >= 0.15} == passes
    assert f'Its slowest part is {name} (' in findings(history)[0].advice
    assert re.search(r'Parts of the model, per step:\n +forward +backward +share +memory', log)
    job.assert_same_as_uninterrupted(hooks=[], env={'TOY_CHECKPOINT': checkpoint})


@pytest.mark.parametrize('part', ['backbone', 'neck'])
def test_a_part_whose_output_lies_in_an_object_keeps_its_backward_time(tmp_path, part):
    job = detector(tmp_path, f'{part} backward', net='Boxed')
    job.launch()
    assert rows(job)[f'net.{part}']['backward'] >= delays.SECONDS


@pytest.mark.long
def test_a_cheap_assigner_that_is_a_module_is_shown(tmp_path):
    job = detector(tmp_path, net='ManyParts')
    job.launch()
    assert rows(job)['net.head.loss().matcher']['kind'] == 'ModuleAssigner'


@pytest.mark.long
def test_on_a_device_parts_are_timed_by_its_events(tmp_path, gpu):
    job = detector(tmp_path, 'neck backward', device=gpu)
    job.launch()
    neck = rows(job)['net.neck']
    assert neck['backward'] >= delays.SECONDS and neck['forward'] > 0
    assert gpu != 'cuda' or neck['memory'] > 0


@pytest.mark.long
def test_memory_is_what_forward_keeps_so_checkpointing_shows(tmp_path, capsys):
    kept = {}
    for checkpoint in ('', 'reentrant'):
        job = detector(tmp_path / checkpoint, checkpoint=checkpoint)
        job.launch()
        kept[checkpoint] = {name: rows(job)[f'net.{name}']['memory']
                            for name in ('backbone', 'neck')}
    layer = 4 * 1024 * 4  # a batch of the backbone's width; its dropout keeps up to two more
    assert 2 * layer <= kept['']['backbone'] == kept['reentrant']['backbone'] < 3.5 * layer
    assert 4 * layer <= kept['']['neck'] < 7 * layer and kept['reentrant']['neck'] < layer / 4
    assert cli.main(['report', str(job.work_dir)]) == 0
    assert re.search(r'\n {6}head \(Head\) .*\n {8}loss\(\) .*\n {10}assigner \(Assigner\) ',
                     capsys.readouterr().out)
    assert 'assigner <small>Assigner</small>' in (job.work_dir / 'report.html').read_text('utf-8')


def test_the_model_is_left_as_it_was_and_a_copy_calls_its_own_methods(tmp_path):
    def note(runner):
        head = getattr(runner.model, 'module', runner.model).net.head
        twin = copy.deepcopy(head)
        toy.record('head', routed='loss' in vars(head) or 'assign' in vars(head.assigner),
                   own=twin.loss.__self__ is twin)

    job = detector(tmp_path)
    job.launch(at=dict.fromkeys((2, 5, 8), note))
    assert [(each['routed'], each['own']) for each in job.events('head')] == [
        (False, True), (True, True), (False, True)]


@pytest.mark.skipif(not hasattr(torch, 'compile'), reason='needs torch 2')
def test_a_compiled_model_is_told_from_one_that_is_not():
    plain, by_method, by_module = (delays.Detector() for _ in range(3))
    by_method.forward = torch.compile(by_method.forward, backend='eager')  # as MMEngine does
    by_module.neck = torch.compile(by_module.neck, backend='eager')
    assert list(map(is_compiled, (plain, by_method, by_module))) == [False, True, True]


def test_mixed_precision_is_not_advised_to_a_model_that_has_it(tmp_path):
    def as_wrap_fp16_model_does(runner, train):
        getattr(runner.model, 'module', runner.model).net.fp16_enabled = True
        train()

    key = 'AmpOptimWrapper' if STACK == 'engine' else 'fp16='
    for drive in (None, as_wrap_fp16_model_does):
        job = Job(tmp_path / str(bool(drive)), samples=16, drive=drive,
                  **delays.planted('forward', hooks=HOOKS[:1], **ONE_EPOCH))
        job.launch()
        assert (key in findings(History(job.work_dir))[0].advice) == (drive is None)


@pytest.mark.long
@pytest.mark.parametrize('workers', [0, 1])
def test_the_transform_behind_rare_slow_samples_is_named(tmp_path, workers):
    """With a worker, the first 64 samples that are timed may well hold no slow one."""
    job = Job(tmp_path, dataset='harness.delays.RareSamples', workers=workers, samples=200,
              batch_size=20, hooks=[HOOKS[0], dict(HOOKS[1], wait=8, warmup=0, active=1)],
              **ONE_EPOCH)
    job.launch()
    advice = next(each.advice for each in findings(History(job.work_dir))
                  if each.culprit == 'data')
    assert re.search(r'Rare samples are slow in RarelySlow: [12] of \d+ took', advice)
