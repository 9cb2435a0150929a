import gc

import pytest

from . import datasets, toolboxes


@pytest.fixture(scope='session')
def project(tmp_path_factory):
    """The folder that training starts in."""
    toolboxes.load()
    gc.freeze()
    folder = tmp_path_factory.mktemp('project')
    datasets.write(folder / 'data')
    return folder
