"""Eight samples of each dataset, at the paths where stock configs look for them."""
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np

SAMPLES = 8


def _box(number):
    return 6 + number, 12 - number, 34 + number, 42 - number


def _picture(path, number):
    """A rectangle on noise. Half of the pictures are tall, and half are wide."""
    height, width = (96, 64) if number % 2 else (64, 96)
    pixels = np.random.RandomState(number).randint(60, 190, (height, width, 3), 'uint8')
    x, y, w, h = _box(number)
    pixels[y:y + h, x:x + w, number % 3] = 255
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), pixels)
    return height, width


def _mask(path, number, shape):
    labels = np.ones(shape, 'uint8')
    x, y, w, h = _box(number)
    labels[y:y + h, x:x + w] = 2 + number % 3
    _write(path, cv2.imencode('.png', labels)[1].tobytes())


def _write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def _coco(root, split, count):
    from mmdet.datasets import CocoDataset
    images, people = [], []
    for number in range(count):
        height, width = _picture(root / f'{split}2017/{number}.jpg', number)
        x, y, w, h = _box(number)
        joints = np.random.RandomState(number).randint((x, y, 2), (x + w, y + h, 3), (17, 3))
        images.append(dict(id=number, file_name=f'{number}.jpg', height=height, width=width))
        people.append(dict(
            id=number + 1, image_id=number, category_id=1, iscrowd=0, bbox=[x, y, w, h], area=w * h,
            segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]],
            keypoints=joints.ravel().tolist(), num_keypoints=17))
    classes = [dict(id=number, name=name)
               for number, name in enumerate(CocoDataset.METAINFO['classes'], 1)]
    for name in (f'annotations/instances_{split}2017', f'annotations/person_keypoints_{split}2017',
                 f'semi_anns/instances_{split}2017.1@10',
                 f'semi_anns/instances_{split}2017.1@10-unlabeled'):
        _write(root / f'{name}.json', json.dumps(dict(
            info={}, images=images, annotations=people, categories=classes)))


def _imagenet(root, split, count):
    for number in range(count):
        _picture(root / f'{split}/{number}.jpg', number)
    _write(root / f'meta/{split}.txt', ''.join(f'{n}.jpg {n % 3}\n' for n in range(count)))


def _segmentation(root, split, count):
    ade = dict(train='training', val='validation')[split]
    for number in range(count):
        for picture, mask in (
                (f'cityscapes/leftImg8bit/{split}/{number}_leftImg8bit.png',
                 f'cityscapes/gtFine/{split}/{number}_gtFine_labelTrainIds.png'),
                (f'ade/ADEChallengeData2016/images/{ade}/{number}.jpg',
                 f'ade/ADEChallengeData2016/annotations/{ade}/{number}.png')):
            _mask(root / mask, number, _picture(root / picture, number))


def _triplets(root, split, count):
    for number in range(count):
        for frame in (1, 2, 3):
            _picture(root / f'sequences/{split}/{number}/im{frame}.png', 2 * (number + frame))
    _write(root / f'tri_{split}list.txt', ''.join(f'{split}/{n}\n' for n in range(count)))


def write(root):
    for split, count in (('train', SAMPLES), ('val', 2)):
        _coco(root / 'coco', split, count)
        _imagenet(root / 'imagenet', split, count)
        _segmentation(root, split, count)
        _triplets(root / 'vimeo_triplet', split.replace('val', 'test'), count)
    for folder in ('lsun/images/bedroom_train', 'celeba-cropped/cropped_images_aligned_png',
                   'cyclegan/facades/trainA', 'cyclegan/facades/trainB'):
        for number in range(SAMPLES):
            _picture(root / folder / f'{number}.png', number)
    script = str(Path(__file__).parents[1] / 'stacks/project/make_kitti.py')
    with mock.patch.object(sys, 'argv', [script, str(root / 'kitti'), '--stack', 'modern']):
        runpy.run_path(script, run_name='__main__')
