"""PointPillars trains to the same weights with GradChecker, which has nothing to say of it."""
import pytest

# Both runs are forked from one process, which spends longer importing than they do training.
TRAIN_EACH = """
import os, runpy, sys
import mmdet3d.apis, mmdet3d.models
tool, *configs = sys.argv[1:]
for config in configs:
    if not os.fork():
        sys.argv = [tool, config, '--work-dir', config[:-3], *os.environ['FLAGS'].split()]
        runpy.run_path(tool, run_name='__main__')
        break
    assert os.wait()[1] == 0
"""


@pytest.mark.parametrize('name, base, flags', [
    ('det3d', 'pointpillars.py', '--cfg-options train_cfg.max_epochs=1'),
    ('legacy', 'pointpillars_mmcv1.py', '--no-validate --cfg-options runner.max_epochs=1')],
    ids=['det3d', 'legacy'])
def test_pointpillars(request, tmp_path, name, base, flags):
    stack = request.getfixturevalue(name)
    hooks = [dict(type='mm_trainhooks.AutoResumeHook'),
             dict(type='mm_trainhooks.GradChecker', interval=5)]
    configs = [tmp_path / 'bare.py', tmp_path / 'checked.py']
    for count, config in enumerate(configs, 1):
        config.write_text(f'_base_ = {str(stack.project / base)!r}\n'
                          f'custom_hooks = {hooks[:count]!r}\n')
    log = stack.run('-c', TRAIN_EACH, stack.tool('mmdet3d'), *configs, FLAGS=flags)
    assert stack.final(tmp_path / 'checked')['meta']['iter'] >= 10
    assert stack.weights(tmp_path / 'checked') == stack.weights(tmp_path / 'bare')
    assert 'grad/voxel_encoder: ' in log and 'grad/bbox_head: ' in log
    assert 'GradChecker:' not in log
