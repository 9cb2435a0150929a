from datetime import timedelta

import pytest

import mm_trainhooks
from mm_trainhooks.base import arguments
from mm_trainhooks.checkpoints.metric_rule import rule_for


@pytest.mark.parametrize('text, seconds', [
    ('90s', 90), ('15m', 900), ('3h50m', 13800), ('1.5 hours', 5400), ('03:50:00', 13800),
    ('1-12:00:00', 129600), (' 2 Days, 1 HR ', 176400), ('3h 50min', 13800), (45, 45), (0.5, 0.5),
    ('45', 45), (timedelta(minutes=2), 120)])
def test_durations_read_as_people_type_them(text, seconds):
    assert arguments.duration('time_limit', text) == seconds


@pytest.mark.parametrize('name, given, fix', [
    ('AutoResumeHook', dict(save_every='15x'), "try '15m' or 500"),
    ('AutoResumeHook', dict(save_every=0), '1 or more'),
    ('AutoResumeHook', dict(save_every=True), 'whole number'),
    ('AutoResumeHook', dict(time_limit='10:00'), "ambiguous; write '10h0m' or '10m0s'"),
    ('AutoResumeHook', dict(time_limit='3h50'), "'3h50m'"),
    ('AutoResumeHook', dict(time_limit=-1), 'longer than zero'),
    ('AutoResumeHook', dict(time_limit=float('nan')), 'longer than zero'),
    ('AutoResumeHook', dict(keep=0), '1 or more'),
    ('AutoResumeHook', dict(interval=2.5), 'whole number'),
    ('AutoResumeHook', dict(exact='maybe'), 'True or False'),
    ('AutoResumeHook', dict(exit_code=256), 'from 0 to 255'),
    ('AutoResumeHook', dict(out_dir='s3://bucket/run'), 'local or mounted'),
    ('AutoResumeHook', dict(out_dir=__file__), 'give a folder'),
    ('SamplerSkipIterationHook', dict(out_dir=3), 'give a folder'),
    ('CheckpointSaver', dict(rule='max'), "'greater', 'less'"),
    ('CheckpointSaver', dict(metric='score'), "rule='greater'"),
    ('CheckpointSaver', dict(metric='error_detection_f1'), "rule='greater'"),
    ('AutoResumeHook', dict(keep='two'), 'whole number'),
    ('AutoResumeHook', dict(keep='nan'), 'whole number'),
    ('CheckpointSaver', dict(save_freq=0), '1 or more'),
    ('CheckpointLoader', dict(keywords=['a']), 'not a string'),
    ('HangWatchdogHook', dict(val_timeout='soon'), "'15m'")])
def test_a_bad_argument_fails_with_its_name_its_value_and_a_fix(name, given, fix):
    with pytest.raises(ValueError) as raised:
        getattr(mm_trainhooks, name)(**given)
    (key, value), = given.items()
    assert f'{key}={value!r}' in str(raised.value)
    assert fix in str(raised.value)


@pytest.mark.parametrize('name, given, advice', [
    ('RecommendedHooks', dict(save_every='30m'), "AutoResumeHook. List .* save_every='30m'"),
    ('RecommendedHooks', dict(interval=5), 'AutoResumeHook or .*SanityCheckHook'),
    ('RecommendedHooks', dict(excludes=[]), "Did you mean 'exclude'"),
    ('AutoResumeHook', dict(Save_Every=5), "Did you mean 'save_every'"),
    ('SafeValidationHook', dict(workers=2), r"'workers'\. It takes background, precheck")])
def test_an_unknown_argument_fails_with_the_right_name_or_the_right_hook(name, given, advice):
    with pytest.raises(TypeError, match=f'^{name} has no argument .*{advice}'):
        getattr(mm_trainhooks, name)(**given)


@pytest.mark.parametrize('name, typed, plain', [
    ('AutoResumeHook', dict(keep='2', interval=' 1_000 ', exit_code='0'),
     dict(keep=2, interval=1000, exit_code=0)),
    ('AutoResumeHook', dict(interval='1e3', keep='3.0', exact='False', save_every='500'),
     dict(interval=1000, keep=3, exact=False, save_every=500)),
    ('AutoResumeHook', dict(exact=' TRUE', time_limit='1e3'), dict(exact=True, time_limit=1000)),
    ('CheckpointSaver', dict(save_freq='2'), dict(save_freq=2)),
    ('CheckpointLoader', dict(strict='yes'), dict(strict=True)),
    ('GradChecker', dict(interval='10', detect_anomaly='0'), dict(interval=10)),
    ('RuntimeProfilerV2', dict(row_limit='-1', interrupt='true'),
     dict(row_limit=-1, interrupt=True))])
def test_quoted_numbers_and_flags_are_the_plain_ones(name, typed, plain):
    def settings(given):
        hook = getattr(mm_trainhooks, name)(**given)
        return {key: repr(value) for key, value in vars(hook).items()
                if isinstance(value, (int, float, str)) and key != 'built_at'}

    assert settings(typed) == settings(plain) != settings({})


@pytest.mark.parametrize('value, iterations, seconds, remarked', [
    (500, 500, None, False), ('500', 500, None, False), ('500s', None, 500, False),
    (500.0, None, 500, True), ('500.0', None, 500, True), (1e3, None, 1000, True),
    ('1e3', None, 1000, True), (0.5, None, 0.5, False), (None, None, None, False)])
def test_only_an_int_counts_iterations(value, iterations, seconds, remarked):
    period = arguments.period('save_every', value)
    assert (*period[:2], period.remark is not None) == (iterations, seconds, remarked)


@pytest.mark.parametrize('rule, names', [
    ('greater', 'terrain_iou mIoU miou MIOU meanIoU aAcc mAP map coco/bbox_mAP_50 bbox_map_50 '
                'segm_mAP_s AR@100 APs mAPH accuracy/top1 top5 F1 f1-score NDS mDice PSNR '
                'KITTI/Car_3D_AP40_moderate_strict car_AP_dist_0.5 strawberry_precision '
                'climate_accuracy glossy_iou'),
    ('less', 'mape MAPE val_loss valLoss loss_iou iou_loss top1_error car_trans_err mATE mAOE mave '
             'RMSE minADE map_ade'),
    (None, 'score shape_distance laptop error_detection_f1 map_chamfer loss/iou trends 42')])
def test_a_metrics_rule_comes_from_whole_words(rule, names):
    assert {name: rule_for(name) for name in names.split()} == dict.fromkeys(names.split(), rule)
