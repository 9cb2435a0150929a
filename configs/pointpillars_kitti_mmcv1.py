# The same for mmdet3d 1.0.0rcN on MMCV 1.x, to be run with that project's own tools/train.py.
# MMCV 1.x has no `mmdet3d::` prefix, so the base is looked up in the installed package.
_base_ = (__import__('mmdet3d').__path__[0]
          + '/.mim/configs/pointpillars/hv_pointpillars_secfpn_6x8_160e_kitti-3d-3class.py')

custom_imports = dict(imports=['mm_trainhooks'])
custom_hooks = [dict(type='mm_trainhooks.AutoResumeHook')]
