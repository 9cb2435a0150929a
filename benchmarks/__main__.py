"""python -m benchmarks [NAME...]: each in a process of its own, one after another."""
import subprocess
import sys
from pathlib import Path

ON_REQUEST = ('gpu', 'recovery_digits', 'recovery_soak', 'soak')


def main():
    known = sorted(path.stem for path in Path(__file__).parent.glob('[a-z]*.py'))
    names = sys.argv[1:] or [name for name in known if name not in ON_REQUEST]
    if set(names) - set(known):
        sys.exit(f'the benchmarks are: {", ".join(known)}')
    failed = []
    for name in names:
        print(f'\n## {name}\n', flush=True)
        if subprocess.run([sys.executable, '-m', f'benchmarks.{name}']).returncode:
            failed.append(name)
    sys.exit(f'failed: {", ".join(failed)}' if failed else 0)


if __name__ == '__main__':
    main()
