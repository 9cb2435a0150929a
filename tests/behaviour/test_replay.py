"""`mm-trainhooks replay` names where a saved failure comes from."""
import enum
import re

import numpy as np
import pytest
import torch

from harness import STACK, toy, troubles
from harness.planted import ODD_SAMPLE
from harness.project import Project, fork_trials
from mm_trainhooks.checkpoints import objects, reading, store

CHECKED = [dict(type='AutoResumeHook'), dict(type='GradChecker')]


@pytest.fixture(autouse=True)
def _forked(monkeypatch):
    fork_trials(monkeypatch)


def _without_unconfigured_hooks(runner, train):
    if STACK == 'engine':  # it draws a random number, and the dumped config doesn't name it
        runner.hooks[:] = [hook for hook in runner.hooks if type(hook).__name__ != 'Counter']
    train()


def failed(folder, net='WithStem', dataset='Marked', hooks=CHECKED, at=None, **options):
    project = Project(folder, net=f'harness.planted.{net}', dataset=f'harness.planted.{dataset}',
                      hooks=hooks, **options)
    project.log = project.launch(at=at or {}, drive=_without_unconfigured_hooks, expect=1).log
    assert 'mm-trainhooks replay' in project.log
    return project


@pytest.mark.parametrize('hooks', [CHECKED, CHECKED[1:]], ids=['seeded', 'unseeded'])
def test_a_nan_born_in_forward(tmp_path, capfd, loop, hooks):
    project = failed(tmp_path, 'LogOfNegative', loop=loop, hooks=hooks)
    before = project.files()
    output = project.replay(capfd)
    assert 'The forward pass made a NaN in net.stem (Stem).' in output
    assert '\n    logarithm = shifted.log()\n' in output
    assert 'input raw: float32[4, 8], from -100 to ' in output
    assert 'local shifted: float32[4, 8], from -50 to ' in output
    assert 'net.mask' not in output
    assert project.files() == before


def test_a_nan_born_only_in_backward(tmp_path, capfd):
    output = failed(tmp_path, 'SqrtAtZero', accumulate=5).replay(capfd)
    assert 'The backward pass made an infinity in net.stem (Stem), in SqrtBackward' in output
    assert '\n    norm = energy.sqrt()\n' in output
    assert 'local energy: float32[4, 8], from 0 to ' in output
    assert 'It became a NaN in net.stem (Stem), in ' in output
    assert 'forward pass' not in output


def test_a_backward_pass_under_activation_checkpointing(tmp_path, capfd):
    assert 'in net.stem (Stem), in SqrtBackward' in failed(tmp_path, 'Recomputed').replay(capfd)


@pytest.mark.cuda
def test_the_overflows_of_a_loss_scaler_are_no_fault(tmp_path, capfd):
    scaling = dict(loss_scale=dict(init_scale=2.0**60))
    config = ({'optim_wrapper': dict(type='AmpOptimWrapper', **scaling)} if STACK == 'engine'
              else {'optimizer_config': dict(type='Fp16OptimizerHook', **scaling)})
    project = failed(tmp_path, device='cuda', config=config, at={2: 'raise'})
    assert 'the step runs through' in project.replay(capfd, expect=1)


def test_an_overflow_in_one_layer(tmp_path, capfd):
    output = failed(tmp_path, 'Overflow').replay(capfd)
    assert re.search(r'forward pass made an infinity in net\.stem\.scale \(Linear\)', output)
    assert 'parameter weight: float32[8, 8], from 1e+37 to 1e+37' in output
    assert 'It became a NaN in net.backbone.0 (Linear).' in output


def test_an_overflow_in_a_method_that_also_holds_a_mask(tmp_path, capfd):
    output = failed(tmp_path, 'OverflowBesideMask').replay(capfd)
    assert 'made an infinity in net (OverflowBesideMask).' in output
    assert '\n    weights = (-x).exp()\n' in output


def test_a_buffer_that_the_failed_step_spoilt_is_not_blamed(tmp_path, capfd):
    output = failed(tmp_path, 'SpoilsItsMemory').replay(capfd)
    assert 'saved not finite: net.memory. This starts from their initial values.' in output
    assert 'made a NaN in net.stem (Stem).' in output


def test_a_buffer_that_an_earlier_step_spoilt_is_blamed(tmp_path, capfd):
    output = failed(tmp_path, 'SpoilsItsMemoryForLater').replay(capfd)
    assert 'saved not finite: net.memory. With their initial values the step passes' in output


def test_a_gradient_that_a_tensor_hook_spoils(tmp_path, capfd):
    output = failed(tmp_path, 'BadTensorHook').replay(capfd)
    assert 'in net.stem (Stem), in a tensor hook or a sum of gradients, before MulBack' in output
    assert '\n    doubled = features * 2\n' in output


@pytest.mark.parametrize('accumulate', [1, 2])
def test_a_gradient_that_a_hook_point_spoils(tmp_path, capfd, loop, accumulate):
    project = failed(tmp_path, loop=loop, accumulate=accumulate,
                     hooks=[*CHECKED, dict(type='SpoilsGradients')])
    assert 'The gradients of net.backbone.0.weight are not finite' in project.replay(capfd)


def test_another_error_in_the_same_method_is_not_the_saved_one(tmp_path, capfd, monkeypatch):
    project = failed(tmp_path, 'Reshapes')
    monkeypatch.setenv('CODE_IS_CHANGED', '1')
    assert 'raises another exception, in net.stem' in project.replay(capfd, expect=1)


def test_a_nan_that_the_batch_brings(tmp_path, capfd):
    output = failed(tmp_path, dataset='HoldsNan').replay(capfd)
    assert re.search(r'The batch itself holds values that are not finite, in x.*1 NaN', output)
    assert 'pass made' not in output


def test_a_batch_that_the_step_spoils_in_place_is_loaded_again(tmp_path, capfd):
    output = failed(tmp_path, 'InPlace').replay(capfd)
    assert 'made a NaN in net (InPlace)' in output
    assert 'The batch' not in output


@pytest.mark.parametrize('hooks', [CHECKED, CHECKED[1:]], ids=['seeded', 'unseeded'])
def test_a_sample_that_raises(tmp_path, capfd, hooks):
    output = failed(tmp_path, dataset='Unreadable', workers=2, hooks=hooks).replay(capfd)
    assert (f'Loading sample {ODD_SAMPLE} (velodyne/000007.bin) raises the saved exception, '
            'in Load:') in output
    assert 'ValueError: cannot reshape' in output


@pytest.mark.parametrize('hooks', [CHECKED, CHECKED[1:]], ids=['seeded', 'unseeded'])
def test_a_saved_exception_recurs_with_the_same_random_numbers(tmp_path, capfd, hooks):
    project = failed(tmp_path, 'ByChance', hooks=hooks, seed=None)
    output = project.replay(capfd, path=project.work_dir / 'debug_ep0.pth')
    assert 'The step raises the saved exception, in net.stem (Stem):' in output
    assert 'net.mask' not in output
    assert re.search(r'ArithmeticError: drew [\d.]+', project.log)[0] in output


def test_a_nan_born_outside_any_module_with_dicts_for_indices(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(toy, 'DictIndices', troubles.DictIndices, raising=False)
    project = Project(tmp_path, net='harness.troubles.Matching', sampler='DictIndices',
                      dataset='harness.troubles.NegativeBox', hooks=CHECKED)
    project.launch(expect=1)
    output = project.replay(capfd)
    assert re.search(r'Not finite in assign \(.*\):\n  cost: float32\[4, 2\], .*, 1 NaN\n', output)
    assert re.search(r'Not finite in _match \(.*\):\n  cost_matrix: .*, 1 NaN\n', output)
    assert "{'idx': 7, 'aug_config': {'flip': False}} (images/0007.jpg)" in output


def test_a_step_that_does_not_fail_again(tmp_path, capfd, loop):
    output = failed(tmp_path, loop=loop, at={24: 'raise'}, validate=True).replay(capfd, expect=1)
    assert 'iteration 24, rank 0 of 1' in output
    assert 'The failure does not recur: the step runs through' in output
    assert 'MemoryError: planted failure' in output


def test_a_sample_that_loads_again(tmp_path, capfd, monkeypatch):
    project = failed(tmp_path, dataset='Unreadable')
    monkeypatch.setenv('FILE_IS_REPAIRED', '1')
    assert 'does not recur: the batch loads' in project.replay(capfd, expect=1)


def test_the_rank_with_the_fault_is_found(tmp_path, capfd):
    project = failed(tmp_path, 'LogOfNegative', ranks=2)
    assert len(list(project.work_dir.glob('debug_ep0*.pth'))) == 2
    last = project.replay(capfd).rpartition('debug_ep0')[2]
    assert re.search(rf'of 2, samples \[.*\b{ODD_SAMPLE}\b', last)
    assert 'made a NaN in net.stem' in last


@pytest.mark.parametrize('net, typed, line, answer', [
    ('LogOfNegative', 'p "low", shifted.min().item(), "logarithm" in dir()\nquit\n',
     '-> logarithm = shifted.log()', "('low', -50.0, False)"),
    ('SqrtAtZero', 'next\np "low", norm.min().item()\ncontinue\n', '-> norm = energy.sqrt()',
     "('low', 0.0)"),
    ('ByChance', 'p "low", raw.min().item()\n', '-> raise ArithmeticError', "('low', -100.0)"),
], ids=['forward', 'backward', 'exception'])
def test_pdb_stops_at_the_fault(tmp_path, capfd, monkeypatch, net, typed, line, answer):
    project = failed(tmp_path, net)
    fork_trials(monkeypatch, typed)
    output = project.replay(capfd, '--pdb')
    assert output.index('net.stem (Stem)') < output.index(line) < output.index(answer)


def test_a_file_without_tensors_falls_back_on_the_last_checkpoint(tmp_path, capfd):
    project = failed(tmp_path, 'LogOfNegative', hooks=[dict(type='AutoResumeHook', save_every=1),
                                                       dict(type='GradChecker')])
    path = project.work_dir / 'debug_ep0.pth'
    with open(path, 'rb') as file:
        record = reading.load(file, path, {})
    stamp = record['meta']['mm_trainhooks']
    stamp['conversions'] = [entry for entry in stamp['conversions'] if entry[0][0] != 'batch']
    store.write({**record, 'batch': None, 'packed_batch': None, 'state_dict': {}}, path)
    output = project.replay(capfd)
    assert re.search(r'holds no weights.*latest_iter\.pth', output)
    assert 'made a NaN in net.stem' in output


@pytest.mark.skipif(STACK != 'engine', reason='MMCV 1.x takes the config from its command')
def test_the_stored_config_is_run_only_if_there_is_no_file(tmp_path, capfd):
    project = failed(tmp_path, 'LogOfNegative')
    [dump] = project.work_dir.glob('*.py')
    dump.write_text(dump.read_text().replace('LogOfNegative', 'WithStem'))
    output = project.replay(capfd, expect=1)
    assert f"Config: {dump}\nIt differs from the failed run's in model.net." in output
    dump.unlink()
    assert 'Config: the text stored in' in project.replay(capfd)


def test_bad_input(tmp_path, capfd):
    project = Project(tmp_path)
    assert 'does not exist' in project.replay(capfd, expect=2)
    project.launch(at={3: 'SIGTERM'}, expect=75)
    assert 'has no debug_ep*.pth' in project.replay(capfd, expect=2)
    assert 'not the record of a failed step' in project.replay(capfd, path=project.checkpoints[0],
                                                               expect=2)
    project.launch(at={5: 'raise'}, expect=1)
    assert 'names no config file' in project.replay(capfd, '--', 'python', __file__, expect=2)
    wider = Project(tmp_path / 'wider', net='harness.toy.WiderNet')
    assert 'another model' in project.replay(capfd, *wider.own_command(), expect=2)
    debug = project.work_dir / 'debug_ep0.pth'
    debug.write_bytes(debug.read_bytes()[:1000])
    assert 'truncated' in project.replay(capfd, expect=2)


class Mode(enum.IntEnum):
    LIDAR = 0


class Boxes:
    def __init__(self, tensor):
        self.tensor = tensor


class Closes:
    def __del__(self): ...


def test_objects_in_a_batch_survive_a_file_that_runs_no_code(tmp_path):
    sample = Boxes({'boxes': (Boxes(torch.ones(2, 7)),), 'kind': Boxes, 'mode': Mode.LIDAR,
                    'fields': {'a'}, 'calibration': np.eye(2, dtype='float32')})
    store.write(objects.pack([sample]), tmp_path / 'batch.pth')
    [built] = objects.unpack(reading.read(tmp_path / 'batch.pth', {}))
    fields = built.tensor
    assert fields['boxes'][0].tensor.equal(torch.ones(2, 7))
    assert (fields['kind'], fields['fields']) == (Boxes, {'a'})
    assert fields['mode'] is Mode.LIDAR
    assert fields['calibration'].dtype == np.float32
    with pytest.raises(TypeError, match='Closes'):
        objects.pack(Closes())
