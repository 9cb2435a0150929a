"""RuntimeProfiler, RuntimeProfilerV2, and profiling a running job."""
import json
import numbers
import os
import re

import pytest
import torch

import mm_trainhooks
from harness import Job, delays, toy
from harness.jobs import wait_for
from mm_trainhooks import cli
from mm_trainhooks.run import UnsupportedError
from mm_trainhooks.stopping.requests import Request
from mm_trainhooks.timing.profiler.capture import FRAGILE, HAS_STACKS
from mm_trainhooks.timing.profiler.transforms import REST, TransformTimer
from mm_trainhooks.timing.report.history import History
from mm_trainhooks.timing.report.verdict import findings

RESUME, TIMER = dict(type='AutoResumeHook'), dict(type='IterationTimer')
ONE_EPOCH = dict(epochs=1, validate=False, stock_checkpoints=None)
KINETO = torch.autograd.kineto_available()


def v2(**arguments):
    return dict(type='RuntimeProfilerV2', **{'active': 2, **arguments})


def read_trace(path):
    """Checks it against Chrome's Trace Event Format."""
    trace = json.loads(path.read_text(encoding='utf-8'))
    events = trace['traceEvents'] if isinstance(trace, dict) else trace
    for event in events:
        assert event['ph'] in ('X', 'M', 'i', 's', 'f') and isinstance(event['name'], str)
        assert 'pid' in event and isinstance(event['ts'], numbers.Real)
        assert event['ph'] != 'X' or ('tid' in event and event['dur'] >= 0)
    return events


def names(path):
    return [event['name'] for event in read_trace(path)]


def traces(job):
    return {int(path.parent.name[len('iter_'):]): path
            for path in sorted(job.work_dir.glob('profile/*/rank0.pt.trace.json'))}


def steps_in(path):
    return sum(name.startswith('ProfilerStep') for name in names(path))


def test_forward_and_backward_are_profiled_apart(tmp_path, loop):
    job = Job(tmp_path, loop=loop, hooks=[dict(type='RuntimeProfiler', row_limit=-1)], **ONE_EPOCH)
    log = job.launch().log
    forward, backward = (
        re.search(f'{name} profile of iteration 3, by self_cpu_time_total:(.*?)Its trace', log,
                  re.DOTALL)[1] for name in ('Forward', 'Backward'))
    assert 'aten::addmm' in forward and 'Backward' not in forward
    assert 'AddmmBackward' in backward and 'aten::addmm' not in backward
    assert {'phase: forward', 'phase: loss'} <= set(names(job.work_dir / 'forward_trace.json'))
    assert 'phase: backward' in names(job.work_dir / 'backward_trace.json')
    assert ('built without its profiler' in log) != KINETO


def test_one_pass_with_torchs_old_name_for_a_column(tmp_path):
    job = Job(tmp_path, hooks=[dict(type='RuntimeProfiler', forward=False, warm_up=0, row_limit=3,
                                    sort_by='cuda_time_total')], **ONE_EPOCH)
    table = re.search('Backward profile of iteration 1, by cpu_time_total:\n(.*?)\nIts trace',
                      job.launch().log, re.DOTALL)[1]
    assert len(table.splitlines()) == 4
    assert not (job.work_dir / 'forward_trace.json').exists()


def test_a_train_step_whose_forward_cannot_be_seen_is_profiled_whole(tmp_path):
    def hide(runner, train):
        model = getattr(runner.model, 'module', runner.model)

        def train_step(self, data, optim_wrapper):
            loss = self(data['x'], data['y'], mode='loss')['loss_cls']
            if hasattr(optim_wrapper, 'update_params'):
                optim_wrapper.update_params(loss)
            return {'loss': loss}

        model.__class__ = type('Custom', (type(model),), {'train_step': train_step,
                                                          '_parse_losses': property()})
        train()

    job = Job(tmp_path, hooks=[dict(type='RuntimeProfiler', backward=False)], **ONE_EPOCH)
    assert 'forward cannot be told from the rest' in job.launch(drive=hide).log
    assert 'aten::addmm' in names(job.work_dir / 'step_trace.json')


@pytest.mark.long
def test_the_schedule_counts_from_this_launch(tmp_path, loop):
    job = Job(tmp_path, loop=loop, hooks=[RESUME], epochs=2, validate=False)
    job.launch(at={13: 'SIGTERM'}, expect=75)
    log = job.launch(hooks=[RESUME, v2(wait=2, warmup=1, repeat=2)]).log
    assert list(traces(job)) == [17, 22] and log.count('Profile per step, over 2 steps') == 2
    path = traces(job)[17]
    assert re.findall(r'Iteration (\d+)', path.with_name('rank0.txt').read_text()) == ['17', '18']
    assert steps_in(path) == 2
    for phase in ('data', 'forward', 'backward', 'optimizer'):
        assert names(path).count(f'phase: {phase}') == 2
    assert re.search(r'aten::addmm .* 2\n', log)  # two layers, so two calls a step
    if KINETO:
        events = read_trace(path)
        assert any([4, 8] in event.get('args', {}).get('Input Dims', ()) for event in events)
        assert '[memory]' in names(path)
        assert ('toy.py' in path.read_text(encoding='utf-8')) == HAS_STACKS


@pytest.mark.long
def test_a_trace_leaves_out_validation_and_goes_on_after_it(tmp_path, loop):
    job = Job(tmp_path, loop=loop, epochs=2, stock_checkpoints=None, hooks=[v2(wait=9, active=4)])
    log = job.launch().log
    assert {first: steps_in(path) for first, path in traces(job).items()} == {11: 2, 13: 2}
    assert re.search(r'over 4 steps.*aten::addmm [^\n]* 2\n', log, re.DOTALL)


@pytest.mark.parametrize('hook', [v2(wait=4), dict(type='RuntimeProfiler', warm_up=4)])
def test_outside_its_window_a_profiler_leaves_the_step_untouched(tmp_path, hook):
    def note(runner):
        model = getattr(runner.model, 'module', runner.model)
        toy.record('model', tapped=any(name.endswith('parse_losses') for name in vars(model)))

    job = Job(tmp_path, hooks=[hook], **ONE_EPOCH)
    job.launch(at=dict.fromkeys((1, 5, 12), note))
    assert [event['tapped'] for event in job.events('model')] == [False, True, False]


@pytest.mark.skipif(not FRAGILE, reason='for the torch whose profiler gloo crashes')
def test_many_cycles_on_two_ranks(tmp_path):
    job = Job(tmp_path, ranks=2, samples=96, epochs=3, validate=False,
              hooks=[RESUME, v2(wait=0, repeat=0)])
    assert job.launch().log.count('Profile per step') == 12


def test_a_run_that_is_too_short_says_so(tmp_path):
    log = Job(tmp_path, hooks=[v2(wait=50), dict(type='RuntimeProfiler', warm_up=50)],
              **ONE_EPOCH).launch().log
    assert log.count('The launch ended before') == 2


def test_traces_load_in_holistic_trace_analysis(tmp_path):
    analysis = pytest.importorskip('hta.trace_analysis')
    job = Job(tmp_path, ranks=2, hooks=[v2(active=3)], **ONE_EPOCH)
    job.launch()
    trace = analysis.TraceAnalysis(trace_dir=str(traces(job)[3].parent),
                                   include_last_profiler_step=True).t
    assert sorted(trace.get_all_traces()) == [0, 1]
    assert len(trace.get_iterations(1)) == 3
    assert 'phase: backward' in trace.symbol_table.get_sym_table()


@pytest.mark.parametrize('hook, last', [(dict(type='RuntimeProfiler'), 3), (v2(), 4)])
def test_interrupt_suspends_and_the_run_can_go_on(tmp_path, loop, hook, last):
    job = Job(tmp_path, loop=loop, hooks=[RESUME], epochs=2)
    job.launch(hooks=[dict(hook, interrupt=True), RESUME], expect=75)
    assert (job.status['state'], job.status['iter']) == ('suspended', last)
    job.launch()
    job.assert_same_as_uninterrupted()


@pytest.mark.long
@pytest.mark.parametrize('ranks', [1, 2])
def test_interrupt_needs_no_other_hook_and_waits_for_both_profilers(tmp_path, ranks):
    job = Job(tmp_path, ranks=ranks, samples=48 * ranks,
              hooks=[dict(type='RuntimeProfiler', interrupt=True), v2(wait=4)])
    job.launch(expect=75)
    assert job.status['state'] == 'suspended' and len(job.steps) < 12 and not job.stages
    assert (job.work_dir / 'backward_trace.json').exists() and steps_in(traces(job)[6]) == 2


@pytest.mark.long
def test_an_import_while_profiling_leaves_a_sound_trace(tmp_path):
    def run_fresh_code(runner):
        for number in range(50):
            exec(compile(f'def made_{number}(): pass\nmade_{number}()', f'module_{number}', 'exec'),
                 {})

    job = Job(tmp_path, hooks=[v2()], **ONE_EPOCH)
    log = job.launch(at={3: run_fresh_code}).log
    path, = traces(job).values()
    assert steps_in(path) == 2 and 'Profiling failed' not in log


def test_a_profiler_that_fails_does_not_end_training(tmp_path):
    def break_profiler():
        def start(self):
            raise RuntimeError('no CUPTI')

        torch.profiler.profile.__enter__ = start

    job = Job(tmp_path, hooks=[v2(), dict(type='RuntimeProfiler')], **ONE_EPOCH)
    assert job.launch(before=break_profiler).log.count("given up: RuntimeError('no CUPTI')") == 2
    assert job.result['iter'] == 12


def test_an_error_in_a_profiled_step_is_the_one_reported(tmp_path):
    log = Job(tmp_path, hooks=[v2()]).launch(at={3: 'raise'}, expect=1).log
    assert log.rstrip().splitlines()[-1] == 'MemoryError: planted failure'


@pytest.mark.parametrize('place, name, workers', [
    ('transform', 'Decode', 0), ('transform', 'Decode', 1), ('function', 'plain_function', 0),
    ('loader', REST, 0), ('loader', REST, 1)])
def test_a_delay_in_the_pipeline_is_blamed_on_its_transform(tmp_path, place, name, workers):
    job = Job(tmp_path, **delays.planted(place, hooks=[TIMER, v2(wait=9, active=1)],
                                         workers=workers, **ONE_EPOCH))
    assert not job.launch().survivors()
    history = History(job.work_dir)
    slowest, seconds = history.transforms[0]
    assert slowest == name and seconds > delays.SECONDS / 5
    verdict = findings(history)[0]
    assert verdict.culprit == 'data'
    assert ('outside its transforms' if name == REST else f'transform is {name}') in verdict.advice


@pytest.mark.long
def test_timing_the_pipeline_moves_no_file_that_a_worker_reads(tmp_path):
    job = Job(tmp_path, dataset='harness.delays.RecordFile', workers=1, hooks=[RESUME, v2()],
              **ONE_EPOCH)
    job.launch()
    assert REST in dict(History(job.work_dir).transforms)
    job.assert_same_as_uninterrupted(hooks=[RESUME])


def test_a_stream_with_workers_is_not_read_a_second_time():
    with pytest.raises(UnsupportedError, match='num_workers=0'):
        TransformTimer(torch.utils.data.DataLoader(torch.utils.data.ChainDataset([]),
                                                   num_workers=1))


def test_the_pipeline_is_left_as_it_was(tmp_path):
    def note(runner):
        loader = getattr(runner, 'data_loader', None) or runner.train_dataloader
        jitter, _, function = loader.dataset.pipeline.transforms
        toy.record('pipeline', kind=isinstance(jitter, delays.Jitter),
                   same=type(jitter) is delays.Jitter and function is delays.plain_function)

    job = Job(tmp_path, **delays.planted('', hooks=[v2()], **ONE_EPOCH))
    job.launch(at={2: note, 9: note})
    assert [(event['kind'], event['same']) for event in job.events('pipeline')] == [(True, False),
                                                                                    (True, True)]


def hold(runner):
    toy.record('held')
    supervisor = next(listener for listener in runner.call_hook.__self__.listeners
                      if hasattr(listener, 'requests'))
    wait_for(lambda: supervisor.requests.reason(Request.PROFILE))


def profile_while_held(job, **changes):
    launch = job.start(**changes)
    try:
        wait_for(lambda: job.events('held'))
        assert cli.main(['profile', str(job.work_dir)]) == 0
    finally:
        launch.wait()


@pytest.mark.long
@pytest.mark.parametrize('ranks, loop', [(1, 'iter'), (2, 'epoch')])
def test_a_running_job_is_profiled_on_request(tmp_path, capsys, ranks, loop):
    job = Job(tmp_path, ranks=ranks, loop=loop, samples=48 * ranks, workers=1, persistent=True,
              dataset='harness.delays.Samples')
    profile_while_held(job, at={2: hold}, on_rank=0)
    output = capsys.readouterr().out
    assert 'Slowest operators' in output and 'Jitter' in output and 'waiting for data' in output
    assert len(list(job.work_dir.glob('profile/*/*.pt.trace.json'))) >= ranks
    assert job.status['launches'] == 1
    job.assert_same_as_uninterrupted()
    assert cli.main(['profile', str(job.work_dir)]) == 2
    assert 'no job is running' in capsys.readouterr().err


@pytest.mark.long
def test_a_request_is_answered_with_the_present_pace(tmp_path, capsys):
    def slow_down(runner):
        os.environ['TOY_DELAY'] = 'loader'
        hold(runner)

    job = Job(tmp_path, **delays.planted('', hooks=[RESUME, TIMER], loop='iter', epochs=11,
                                         validate=False, stock_checkpoints=None))
    profile_while_held(job, at={100: slow_down})
    output = capsys.readouterr().out
    assert float(re.search(r'waiting for data +([\d.]+) ms', output)[1]) > 900 * delays.SECONDS
    assert int(re.search(r'(\d+) steps timed', output)[1]) < 30


@pytest.mark.parametrize('name, arguments, message', [
    ('RuntimeProfiler', dict(sort_by='speed'), "sort_by='speed' is unknown; use one of"),
    ('RuntimeProfiler', dict(forward=False, backward=False), 'nothing to profile'),
    ('RuntimeProfilerV2', dict(active=0), 'active=0 is not allowed'),
    ('RuntimeProfilerV2', dict(repeat=0, interrupt=True), 'would never act'),
    ('IterationTimer', dict(warmup_iter=-1), 'warmup_iter=-1 is not allowed')])
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(mm_trainhooks, name)(**arguments)


@pytest.mark.cuda
def test_on_cuda_tables_are_by_device_time_and_traces_hold_kernels(tmp_path):
    job = Job(tmp_path, device='cuda', hooks=[v2(wait=5), dict(type='RuntimeProfiler')],
              **ONE_EPOCH)
    assert job.launch().log.count('by self_device_time_total') == 3
    for path in (traces(job)[7], job.work_dir / 'backward_trace.json'):
        assert any(event.get('cat', '').lower() == 'kernel' for event in read_trace(path))
