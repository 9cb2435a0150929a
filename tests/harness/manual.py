"""The code blocks of the README and of docs/."""
import os
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def blocks(page, language):
    return re.findall(rf'^```{language}\n(.*?)^```', page.read_text(encoding='utf-8'), re.M | re.S)


def as_checkout(folder):
    """Makes `folder` serve as the repository's root. Returns the environment for its commands."""
    for name in ('configs', 'tools'):
        (folder / name).symlink_to(ROOT / name)
    return {'PATH': f'{Path(sys.executable).parent}{os.pathsep}{os.environ["PATH"]}',
            'CUDA_VISIBLE_DEVICES': ''}
