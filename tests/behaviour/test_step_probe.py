"""The phases of a step, and the four hook points between them."""
import copy
import io
import itertools
import pickle

import pytest
import torch

from harness import STACK, Job, toy
from mm_trainhooks.run.events import Listener
from mm_trainhooks.run.probe import PARTS, StepProbe

if STACK == 'engine':
    from mmengine.hooks import Hook

    from mm_trainhooks.stacks.engine.hook import EngineHook as OurHook
else:
    from mmcv.runner import Hook

    from mm_trainhooks.stacks.legacy.hook import LegacyHook as OurHook

SHORT = dict(epochs=1, stock_checkpoints=None)


class Phases(Listener, OurHook):
    def __init__(self, start=0):
        self.start, self.seen = start, []

    def on_safe_point(self, run, between_steps):
        if run.position.iter == self.start:
            run.shared(StepProbe).hold(self)

    def on_phase(self, run, phase):
        assert phase not in PARTS or run.step is not None
        self.seen.append(phase)

    def on_step_end(self, run, step):
        toy.record('phases', names=self.seen[self.seen.index('step'):])
        self.seen = []


class Points(Hook):
    def after_data_to_device(self, runner, data_batch):
        toy.record('point', name='data', value=data_batch['y'].numel())

    def after_forward(self, runner, losses):
        toy.record('point', name='forward', value=list(losses))

    def after_parse_loss(self, runner, loss):
        toy.record('point', name='loss', value=loss.requires_grad)

    def after_backward(self, runner):
        norm = torch.stack([each.grad.norm() for each in runner.model.parameters()]).norm()
        toy.record('point', name='backward', value=float(norm))


def probed(*extra, start=0, prepare=None):
    def drive(runner, train):
        for hook in (Phases(start), *extra):
            runner.register_hook(hook)
        if prepare:
            prepare(runner)
        train()

    return drive


def parts(job):
    return [[name for name, _ in itertools.groupby(n for n in event['names'] if n in PARTS)]
            for event in job.events('phases')]


@pytest.mark.parametrize('options', [dict(clip=True, ema=True), dict(ranks=2, loop='iter')])
def test_every_part_is_entered_and_nothing_changes(tmp_path, options):
    job = Job(tmp_path, **SHORT, **options)
    job.launch(drive=probed())
    assert parts(job) == [list(PARTS)] * 12
    assert all(event['names'][-1] == 'hooks' for event in job.events('phases'))
    job.assert_same_as_uninterrupted()


def test_joins_in_mid_run_and_follows_accumulation(tmp_path):
    job = Job(tmp_path, **SHORT, accumulate=2)
    job.launch(drive=probed(start=4))
    assert parts(job) == [[]] * 4 + [list(PARTS[:-1]), list(PARTS)] * 4


def test_hook_points_come_in_order_and_before_clipping(tmp_path):
    job = Job(tmp_path, **SHORT, clip=True, hooks=[dict(type='IterationTimer')])
    job.launch(drive=probed(Points()))
    points = job.events('point')
    assert [point['name'] for point in points] == ['data', 'forward', 'loss', 'backward'] * 12
    assert [point['value'] for point in points[:3]] == [4, ['loss_cls'], True]
    assert points[3]['value'] > 0.6
    assert parts(job) == [list(PARTS)] * 12


def test_hooks_that_only_look_turn_on_no_hook_point(tmp_path):
    job = Job(tmp_path, **SHORT, hooks=[dict(type=name) for name in (
        'InformationWriter', 'RuntimeProfiler', 'HangWatchdogHook')])
    job.launch(drive=probed(Points()))
    assert len(job.steps) == 12 and not job.events('point')


def test_a_method_that_only_shares_a_name_is_not_called(tmp_path):
    class Activations(Hook):
        def after_forward(self, module, inputs, output):
            raise AssertionError

    job = Job(tmp_path, **SHORT, hooks=[dict(type='GradChecker')])
    log = job.launch(drive=probed(Activations())).log
    assert log.count('Activations.after_forward(module, inputs, output) is not called') == 1


def test_custom_train_step_stays_step_where_parts_cannot_be_told(tmp_path):
    def train_step(model, data, optimizer=None, optim_wrapper=None):
        optimizer = optimizer or optim_wrapper.optimizer
        optimizer.zero_grad()
        loss = model.net(data['x'].reshape(-1, 8), data['y'].reshape(-1))['loss_cls']
        loss.backward()
        optimizer.step()
        return {'loss': loss}

    def prepare(runner):
        type(getattr(runner.model, 'module', runner.model)).train_step = train_step

    job = Job(tmp_path, **SHORT, config={} if STACK == 'engine' else dict(optimizer_config=None))
    job.launch(drive=probed(prepare=prepare))
    assert all(set(names) - {'to_device'} == {'optimizer'} for names in parts(job))
    assert job.events('phases')[-1]['names'][-4:] == ['step', 'optimizer', 'step', 'hooks']


def test_model_can_be_copied_and_optimizer_wrapped_meanwhile(tmp_path):
    def meddle(runner):
        model = getattr(runner.model, 'module', runner.model)
        pickled = pickle.dumps(model)
        assert b'mm_trainhooks' not in pickled
        torch.save(model, io.BytesIO())
        name = 'parse_losses' if STACK == 'engine' else '_parse_losses'
        for twin in (copy.deepcopy(model), pickle.loads(pickled)):
            assert getattr(twin, name).__self__ is twin
            assert getattr(twin, name)({'loss': torch.ones(2)})[0] == 1
        optimizer = runner.optim_wrapper.optimizer if STACK == 'engine' else runner.optimizer
        torch.optim.lr_scheduler.StepLR(optimizer, 100)

    def drive(runner, train):
        probed()(runner, train)
        model = getattr(runner.model, 'module', runner.model)
        assert not {'parse_losses', '_parse_losses', 'train_step'} & set(vars(model))

    job = Job(tmp_path, **SHORT)
    job.launch(drive=drive, at={3: meddle})
    assert parts(job) == [list(PARTS)] * 12


@pytest.mark.long
@pytest.mark.skipif(STACK != 'engine' or not hasattr(torch, 'compiler'), reason='needs compile')
def test_compiled_train_step_is_not_compiled_again_and_again(tmp_path):
    def backend(graph, inputs):
        toy.record('compiled', steps=len(job.steps), calls=str(graph.graph))
        return graph.forward

    def prepare(runner):
        runner.model.train_step = torch.compile(runner.model.train_step, backend=backend)

    # torch 2.1 cannot compile SGD with momentum.
    job = Job(tmp_path, **SHORT, validate=False, net='harness.faults.Plain',
              hooks=[dict(type='GradChecker')],
              config={'param_scheduler': None, 'optim_wrapper.optimizer.momentum': 0})
    log = job.launch(drive=probed(prepare=prepare)).log
    assert 'grad_norm' in log and 'GradChecker:' not in log
    assert parts(job) == [list(PARTS)] * 12
    graphs = job.events('compiled')
    assert any('cross_entropy' in graph['calls'] for graph in graphs)
    assert all(graph['steps'] < 3 for graph in graphs if 'cross_entropy' in graph['calls'])
