# mmdet3d's own PointPillars for KITTI, with the one line added. Run it from a folder that has
# data/kitti, with mmdet3d's tools/train.py or with `mm-trainhooks train`.
_base_ = ['mmdet3d::pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class.py']

custom_hooks = [dict(type='mm_trainhooks.AutoResumeHook')]
