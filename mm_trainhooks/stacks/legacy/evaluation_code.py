"""Reads a project's hooks for what they do with the scores of an EvalHook."""
from __future__ import annotations

import ast
import inspect
import textwrap
from typing import Any

from ...validation import code


def reads_scores(functions: list[Any]) -> bool:
    """They are in the log buffer's `output`, and the best one is in `meta['hook_msgs']`."""
    names = code.names(functions)
    return ('get_loggable_tags' in names or 'hook_msgs' in code.literals(functions)
            or code.mentions_the_best_file(functions)
            or ('log_buffer' in names and code.any_use(
                functions, {'output'}, lambda key, after: after.opname != 'STORE_SUBSCR')))


def own_use_of_scores(hook: Any) -> str | None:
    """Says how an EvalHook does more with its scores than to log them and to save the best."""
    for method in ('evaluate', '_save_ckpt'):
        if any(method in vars(base) and code.of_class(base) for base in type(hook).__mro__):
            return f'{type(hook).__name__} has its own `{method}`'
    functions = code.called_from(hook, ['_do_evaluate'])
    if reads_scores(functions) or not all(
            map(_only_saves_the_best, (each for each in functions
                                       if 'evaluate' in code.names([each])))):
        return f'{type(hook).__name__} uses the scores in its own `_do_evaluate`'
    return None


def _calls(node: Any, method: str) -> bool:
    return (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
            and node.func.attr == method and getattr(node.func.value, 'id', None) == 'self')


def _only_saves_the_best(function: Any) -> bool:
    """Whether it calls `self.evaluate` at most once, and only hands the result to `_save_ckpt`."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):
        return False
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    calls = [node for node in parents if _calls(node, 'evaluate')]
    if len(calls) != 1:
        return not calls
    loops = (node for node in parents if isinstance(node, (ast.For, ast.While)))
    if any(calls[0] in ast.walk(loop) for loop in loops):
        return False
    statement = parents[calls[0]]
    if isinstance(statement, ast.Expr):
        return True
    if not isinstance(statement, ast.Assign) or not isinstance(statement.targets[0], ast.Name):
        return False
    uses = [parents[node] for node in parents if isinstance(node, ast.Name)
            and node.id == statement.targets[0].id and isinstance(node.ctx, ast.Load)]
    return all(_calls(use, '_save_ckpt') or isinstance(use, ast.If) or (
        isinstance(use, ast.BoolOp) and isinstance(parents[use], ast.If)) or (
        isinstance(use, ast.Compare) and isinstance(use.ops[0], (ast.Is, ast.IsNot)))
        for use in uses)
