"""The docstrings of a class's fields, for help texts.

pydantic can read these itself, but does so for every model as it is imported, which slows the
start of every command.
"""

import ast
import inspect
import sys
from functools import cache
from itertools import pairwise


@cache
def field_docstrings(owner: type) -> dict[str, str]:
    """By the field's name. `owner` is defined at the top level of its module."""
    statements = next(
        node.body
        for node in ast.parse(inspect.getsource(sys.modules[owner.__module__])).body
        if isinstance(node, ast.ClassDef) and node.name == owner.__name__
    )
    found = {}
    for pair in pairwise(statements):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                found[name] = inspect.cleandoc(text)
    return found
