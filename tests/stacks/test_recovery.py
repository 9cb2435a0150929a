"""A corrupt file in real mmdet3d, under the stacks' own training scripts."""
import shutil

import pytest

from mm_trainhooks.recovery import ledger

HOOKS = "custom_hooks = [dict(type='mm_trainhooks.RecoveryHook'), dict(type='SignalOnCue')]\n"


@pytest.mark.parametrize('name, flavour, config, settings, flags', [
    ('det3d', 'modern', 'pointpillars.py',
     'train_cfg = dict(max_epochs=1)\nparam_scheduler = []\n', ()),
    ('legacy', 'legacy', 'pointpillars_mmcv1.py', 'runner = dict(max_epochs=1)\n',
     ('--no-validate',))], ids=['MMEngine', 'MMCV 1.x'])
def test_a_truncated_point_cloud_costs_no_step(request, tmp_path, name, flavour, config, settings,
                                               flags):
    stack = request.getfixturevalue(name)
    shutil.copytree(stack.folder / 'data' / flavour, tmp_path / 'data' / flavour)
    (cloud,) = (tmp_path / 'data' / flavour).glob('training/velodyne_reduced/000003.bin')
    cloud.write_bytes(cloud.read_bytes()[:1004])
    (tmp_path / 'config.py').write_text(f"_base_ = '{stack.project / config}'\n{HOOKS}{settings}")
    work_dir = tmp_path / 'work'
    log = stack.run(stack.tool('mmdet3d'), 'config.py', '--work-dir', work_dir, *flags,
                    cwd=tmp_path)
    assert log.count('velodyne_reduced/000003.bin), which raised in LoadPointsFromFile') == 1
    assert {(each.kind, *each.files) for each in ledger.read(work_dir)} == {
        ('sample', str(cloud.relative_to(tmp_path)))}
    stamp = stack.final(work_dir)['meta']['mm_trainhooks']
    assert stack.iterations(work_dir) == list(range(stamp['max_iters']))
    assert stack.weights(work_dir)
