"""Synthetic tables for the nuScenes devkit, with the fields and proportions of the real ones."""
import json
import random

SAMPLES = 34_149  # in v1.0-trainval
_SWEEPS, _BOXES = 77, 34  # for each sample
_CHANNELS = [f'SENSOR_{number}' for number in range(12)]


def write(root, samples):
    draw = random.Random(0)
    tables = {name: [] for name in (
        'category', 'attribute', 'visibility', 'instance', 'sensor', 'calibrated_sensor',
        'ego_pose', 'log', 'scene', 'sample', 'sample_data', 'sample_annotation', 'map')}

    def token():
        return f'{draw.getrandbits(128):032x}'

    def add(table, **fields):
        tables[table].append({'token': token(), **fields})
        return tables[table][-1]['token']

    def pose():
        return dict(translation=[draw.random() for _ in range(3)],
                    rotation=[draw.random() for _ in range(4)])

    def links():
        return dict(prev=token(), next=token())

    category, log = add('category', name='vehicle.car'), add('log')
    add('map', log_tokens=[log], filename='map.png')
    scene = add('scene', log_token=log)
    sensors = [add('calibrated_sensor', sensor_token=add('sensor', channel=name, modality='camera'),
                   **pose()) for name in _CHANNELS]
    for number in range(samples):
        time = 1_532_402_927_647_951 + 500_000 * number
        sample = add('sample', timestamp=time, scene_token=scene, **links())
        for sweep in range(_SWEEPS):
            add('sample_data', sample_token=sample, timestamp=time + sweep, fileformat='jpg',
                ego_pose_token=add('ego_pose', timestamp=time + sweep, **pose()),
                calibrated_sensor_token=sensors[sweep % 12], is_key_frame=sweep < 12, height=900,
                filename=f'sweeps/CAM/n015-2018-07-24-11-22-45__CAM__{time + sweep}.jpg',
                width=1600, **links())
        instances = [add('instance', category_token=category, nbr_annotations=17,
                         first_annotation_token=token(), last_annotation_token=token())
                     for _ in range(2)]
        for box in range(_BOXES):
            add('sample_annotation', sample_token=sample, instance_token=instances[box % 2],
                visibility_token='4', attribute_tokens=[token()], size=pose()['translation'],
                num_lidar_pts=box, num_radar_pts=0, **pose(), **links())
    (root / 'v1.0-trainval').mkdir(parents=True)
    (root / 'map.png').touch()
    for name, records in tables.items():
        (root / 'v1.0-trainval' / f'{name}.json').write_text(json.dumps(records))
