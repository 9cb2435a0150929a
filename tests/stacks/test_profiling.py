"""Real CenterPoint and PointPillars are profiled, down to transforms and lines of code."""
import json

from mm_trainhooks.timing.report.history import History


def assert_understood(work_dir, prefix=''):
    history = History(work_dir)
    assert {'data', 'to_device', 'forward', 'loss', 'backward', 'optimizer'} <= set(history.means)
    assert {'LoadPointsFromFile', 'ObjectSample'} <= set(dict(history.transforms))
    assert any('conv' in name for name, _ in history.operators)
    parts = {row['name']: row for row in history.parts}
    assert all(parts[prefix + name][key] > 0 for name in ('backbone', 'neck', 'bbox_head.loss()')
               for key in ('forward', 'backward', 'memory'))
    for path in work_dir.glob('profile/*/*.pt.trace.json'):
        assert json.loads(path.read_text())
    return history


def test_the_profile_command_on_a_torch_without_kineto(det3d, tmp_path):
    log = det3d.run('-m', 'mm_trainhooks', 'profile', det3d.project / 'centerpoint.py',
                    '--work-dir', tmp_path, STOP_AT='None')
    assert 'built without its profiler' in log and 'of each step' in log
    lines = assert_understood(tmp_path, 'pts_').waits['lines']
    assert 'get_targets' in lines[0]['callers']
    assert any(line['function'] == 'get_targets_single'
               and f'dense_heads/centerpoint_head.py:{line["line"]}, in get_targets' in log
               for line in lines)
    assert 'On a GPU, each step waits for the device' in log


def test_the_hooks_in_the_training_script_of_mmcv_1(legacy, tmp_path):
    config = tmp_path / 'profiled.py'
    config.write_text(f"""_base_ = [{str(legacy.project / 'pointpillars_mmcv1.py')!r}]
custom_hooks = [dict(type='IterationTimer'), dict(type='InformationWriter'),
                dict(type='RuntimeProfiler', warm_up=1),
                dict(type='RuntimeProfilerV2', wait=5, active=2, interrupt=True)]
""")
    log = legacy.run(legacy.tool('mmdet3d'), config, '--work-dir', tmp_path / 'work',
                     '--no-validate', expect=75)
    assert 'Backward profile of iteration 2' in log and 'Train [1/' in log
    history = assert_understood(tmp_path / 'work')
    assert any(row['name'].startswith('bbox_head.loss().') and row['kind'].endswith('Assigner')
               for row in history.parts)
    assert any('assigner' in line['file'] for line in history.waits['lines'])
