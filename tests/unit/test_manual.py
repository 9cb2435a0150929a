"""The manual quotes what the code says, and the two READMEs give the same instructions."""
import ast
import re

from harness import manual

READMES = [(manual.ROOT / name).read_text(encoding='utf-8')
           for name in ('README.md', 'README_zh-CN.md')]


def texts_of_the_package():
    for path in (manual.ROOT / 'mm_trainhooks').rglob('*.py'):
        nodes = list(ast.walk(ast.parse(path.read_bytes())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        yield from (node.value for node in nodes if isinstance(node, ast.Constant)
                    and isinstance(node.value, str) and node not in docstrings)


def test_the_messages_that_troubleshooting_quotes_exist():
    page = (manual.ROOT / 'docs/troubleshooting.md').read_text(encoding='utf-8')
    quotes = re.findall(r'^\| `([^`]*)` \|', page, re.M)
    assert len(quotes) > 20
    texts = '\0'.join(texts_of_the_package())
    assert not [quote for quote in quotes if quote not in texts]


def test_the_two_readmes_have_the_same_commands_config_lines_links_and_figures():
    def instructions(text):
        prose = re.sub(r'^```.*?^```', '', text, flags=re.M | re.S)
        return (re.findall(r'^```.*?^```', text, re.M | re.S),
                sorted(re.findall(r'`[^`]+`', prose)),
                sorted(re.findall(r'\]\((?!README)(.*?)\)', prose)),
                sorted(re.findall(r'\d[\d,.]* m?s\b', prose)))

    assert instructions(READMES[0]) == instructions(READMES[1])
    assert '(README_zh-CN.md)' in READMES[0] and '(README.md)' in READMES[1]
