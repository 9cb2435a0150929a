"""Makes a stock config small enough for a CPU. Its classes, hooks and pipelines stay."""
from mmengine.config import Config

from . import toolboxes

EPOCHS, ITERATIONS = 3, 12
_WIDTHS = {'in_channels', 'out_channels', 'feat_channels', 'fc_out_channels', 'hid_channels',
           'channels', 'ema_channels', 'embed_dims', 'feedforward_channels', 'feat_dim',
           'num_feats', 'base_channels', 'noise_size', 'cls_feat_channels', 'pose_vec_channels',
           'hidden_dim', 'hidden_dims', 'spe_channels'}
_LENGTHS = {'scale', 'scales', 'img_scale', 'crop_size', 'size', 'border', 'random_size_range',
            'input_size', 'img_size'}
_SMALL_ENOUGH = 64
_EVERYWHERE = dict(
    max_epochs=EPOCHS, max_iters=ITERATIONS, dynamic_intervals=None, batch_size=2, num_workers=1,
    pin_memory=False, load_from=None, pretrained=None, batch_shapes_cfg=None, deepen_factor=0.1,
    stacked_convs=1, nms_pre=50, max_per_img=20, num_csp_blocks=1, mp_start_method='fork')


def _sections(value):
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _sections(item)


def _divided(value, divisor):
    if isinstance(value, (list, tuple)):
        return type(value)(_divided(item, divisor) for item in value)
    return value // divisor if isinstance(value, int) and abs(value) >= _SMALL_ENOUGH else value


def _shrink(section, model):
    for key, value in section.items():
        if key in _EVERYWHERE:
            section[key] = _EVERYWHERE[key]
        elif key in _WIDTHS | _LENGTHS:
            section[key] = _divided(value, model.narrower if key in _WIDTHS else model.smaller)
        elif key == 'init_cfg' and isinstance(value, dict) and value.get('type') == 'Pretrained':
            section[key] = None
    if section.get('type') in ('ResNet', 'ResNetV1c'):  # each stage is 1/16 as wide as ResNet-50's
        section.update(depth=18, base_channels=16, stem_channels=16)
    elif section.get('type') == 'SyncBN':
        section['type'] = 'BN'


def _change(cfg, name, value):
    """`key` is set wherever it occurs, and `Type.key` in every section of that type."""
    kind, _, key = name.rpartition('.')
    places = [section for section in _sections(cfg) if (
        str(section.get('type')).rpartition('.')[2] == kind if kind else key in section)]
    assert places, f'the stock config has no {name}'
    for section in places:
        section[key] = value


def shrunk(model):
    stock = Config.fromfile(toolboxes.folder(model.toolbox) / 'configs' / f'{model.config}.py')
    cfg = Config(stock.to_dict()).to_dict()
    for section in {id(section): section for section in _sections(cfg)}.values():
        _shrink(section, model)
    by_epoch = 'max_epochs' in cfg['train_cfg']
    cfg['train_cfg']['val_interval'] = 1 if by_epoch else ITERATIONS // EPOCHS
    for split in ('test',) if model.validates else ('test', 'val'):
        for part in ('cfg', 'dataloader', 'evaluator'):
            cfg.pop(f'{split}_{part}', None)
    if model.validates:
        cfg['val_dataloader'].update(num_workers=0, persistent_workers=False)
    else:
        cfg['default_hooks']['checkpoint'].update(save_best=None, rule=None)
    cfg['env_cfg'].update(dist_cfg=dict(backend='gloo'))
    cfg['randomness'] = {**cfg.get('randomness', {}), 'seed': 0}
    for name, value in model.changes.items():
        _change(cfg, name, value)
    cfg['custom_hooks'] = [*(cfg.get('custom_hooks') or ()), *model.hooks]
    return cfg
