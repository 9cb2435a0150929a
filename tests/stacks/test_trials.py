"""The scratch launch on real toolboxes: a pure-Python config, and MMCV 1.x's own script."""


def test_a_pure_python_faster_rcnn_is_verified_profiled_and_replayed(det3d, tmp_path):
    def command(*words, expect=0):
        return det3d.run('-m', 'mm_trainhooks', *words, expect=expect)

    config = det3d.project / 'faster_rcnn_lazy.py'
    verdict = command('verify', config, '--iters', 2)
    assert 'resumes exactly' in verdict and 'has no AutoResumeHook' not in verdict
    assert 'of each step' in command('profile', config, '--work-dir', tmp_path / 'profile')
    command('train', config, '--work-dir', tmp_path / 'diverged', '--cfg-options',
            'optim_wrapper.optimizer.lr=1e30', expect=1)
    assert 'The forward pass made' in command('replay', tmp_path / 'diverged')


def test_pointpillars_is_profiled_under_the_script_of_mmdet3d_1(legacy, tmp_path):
    config = legacy.project / 'pointpillars_mmcv1.py'
    output = legacy.run('-m', 'mm_trainhooks', 'profile', config, '--work-dir', tmp_path / 'run',
                        '--cfg-options', 'data.workers_per_gpu=0', 'data.persistent_workers=False',
                        '--', legacy.python, legacy.tool('mmdet3d'), config, '--work-dir',
                        tmp_path / 'real')
    assert 'of each step' in output and 'aten::' in output
    assert not (tmp_path / 'real').exists() and not list(tmp_path.rglob('*.pth'))
