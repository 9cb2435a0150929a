"""`verify` raises no false alarm on real PointPillars."""


def test_pointpillars_resumes_exactly(det3d):
    output = det3d.run('-m', 'mm_trainhooks', 'verify', det3d.project / 'pointpillars.py',
                       '--iters', 4, '--cfg-options', 'randomness.seed=None')
    assert 'pointpillars.py resumes exactly' in output
    assert 'Note' not in output
    assert not (det3d.folder / 'work_dirs').exists()


def test_pointpillars_resumes_exactly_under_the_script_of_mmdet3d_1(legacy, tmp_path):
    config = legacy.project / 'pointpillars_mmcv1.py'
    output = legacy.run('-m', 'mm_trainhooks', 'verify', config, '--iters', 4, '--', legacy.python,
                        legacy.tool('mmdet3d'), config, '--work-dir', tmp_path / 'real',
                        '--no-validate')
    assert 'pointpillars_mmcv1.py resumes exactly' in output
    assert 'Note' not in output
    assert not (tmp_path / 'real').exists()
