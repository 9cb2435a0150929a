import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent

setup(
    name='mm_trainhooks',
    version=re.search(r"__version__ = '(.+)'",
                      (HERE / 'mm_trainhooks/__init__.py').read_text(encoding='utf-8'))[1],
    description='Exact resume, preemption handling and diagnosis for OpenMMLab training',
    long_description=(HERE / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    license='Apache-2.0',
    packages=find_packages(include=['mm_trainhooks', 'mm_trainhooks.*']),
    package_data={'mm_trainhooks': ['py.typed', 'configs/*.py', 'configs/_base_/*.py']},
    python_requires='>=3.8',
    # MMEngine and MMCV each come as several distributions that overwrite one another.
    install_requires=['torch>=1.9', 'numpy>=1.17'],
    extras_require={
        'mmengine': ['mmengine>=0.10'],
        'demo': ['mmengine>=0.10', 'mmcv-lite>=2.0', 'scikit-learn>=1.0'],
    },
    entry_points={'console_scripts': ['mm-trainhooks = mm_trainhooks.cli:main']},
)
