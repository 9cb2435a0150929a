"""Real PointPillars with numba on: what makes it start sooner, or smaller, changes nothing."""
import json

import pytest

PLAIN = [dict(type='mm_trainhooks.AutoResumeHook'), dict(type='NoteSteps'),
         dict(type='SignalOnCue')]
MORE = [dict(type='mm_trainhooks.ShareAnnotationsHook'), dict(type='mm_trainhooks.IterationTimer'),
        dict(type='mm_trainhooks.RuntimeProfilerV2', wait=1, warmup=0, active=1)]


@pytest.mark.parametrize('name, flavour, base, flags, table', [
    ('det3d', 'modern', 'pointpillars.py', ['--cfg-options', 'train_dataloader.num_workers=1'],
     'data_bytes'),
    ('legacy', 'legacy', 'pointpillars_mmcv1.py',
     ['--no-validate', '--seed', '0', '--cfg-options', 'data.workers_per_gpu=1'], 'data_infos')])
def test_batches_and_weights_stay_the_same(stack, tmp_path, name, flavour, base, flags, table):
    python = stack(name)
    python.run(python.project / 'make_kitti.py', f'data/{flavour}', '--stack', flavour,
               '--frames', 400)
    launches = []
    for folder, hooks in (('first', PLAIN), ('second', PLAIN + MORE)):
        config = tmp_path / f'{folder}.py'
        config.write_text(f'_base_ = {str(python.project / base)!r}\ncustom_hooks = {hooks!r}\n')
        launches.append(dict(arguments=[str(config), '--work-dir', str(tmp_path / folder), *flags],
                             env=dict(STOP_AT='4', COMPILED=str(tmp_path / 'compiled.txt'))))
    log = python.run(python.project / 'launches.py', json.dumps(launches), NUMBA_DISABLE_JIT='0',
                     NUMBA_CACHE_DIR=str(tmp_path / 'cache'))

    # The second worker may get further ahead than the first did, and meet another signature.
    compiled = (tmp_path / 'compiled.txt').read_text().splitlines()
    assert any(line.startswith('box_collision_test') for line in compiled)
    assert sorted(compiled) == sorted(set(compiled))
    assert not list(python.tool('mmdet3d').parents[2].rglob('*.nb[ci]'))
    packed = next(line for line in log.splitlines() if 'ShareAnnotationsHook packed' in line)
    assert table in packed and "db_infos['Car']" in packed and 'as they are' not in log
    assert 'Parts of the model' in log
    first, second = ([json.loads(line)['batch'] for line in
                      (tmp_path / folder / 'steps.jsonl').read_text().splitlines()]
                     for folder in ('first', 'second'))
    assert first == second and len(set(first)) == 4
    assert python.weights(tmp_path / 'first') == python.weights(tmp_path / 'second')
