"""Copying medtrain's own modules into a bundle, with everything that they import.

The copies form a package of another name, so they never meet an installed medtrain. Imports are found by reading the
source: a module that a bundle needs must name the others in `from medtrain... import ...` statements.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import medtrain

PACKAGE = "scripts"
"""The folder in which MONAI's bundles keep their code."""

_OWN_IMPORT = re.compile(r"^([ \t]*from )medtrain(?=[\w.]* import )", re.MULTILINE)
_PLAIN_IMPORT = re.compile(r"^([ \t]*import )medtrain(?: as (\w+))?(?=[ \t]*(#|$))", re.MULTILINE)
_PACKAGE_SOURCE = f'"""The modules of medtrain that this bundle runs."""\n\n__version__ = "{medtrain.__version__}"\n'


@dataclass(frozen=True)
class Shipment:
    files: dict[str, bytes]
    """By their paths in the bundle."""
    libraries: set[str]
    """The third-party modules without which the files cannot be imported."""


def shipped_name(name: str) -> str:
    """What a dotted name in medtrain is called in a bundle."""
    return PACKAGE + name.removeprefix("medtrain")


def with_shipped_imports(source: str) -> str:
    source = _PLAIN_IMPORT.sub(lambda found: f"{found[1]}{PACKAGE} as {found[2] or 'medtrain'}", source)
    return _OWN_IMPORT.sub(rf"\g<1>{PACKAGE}", source)


def ship(modules: Iterable[str], api_names: Iterable[str] = ()) -> Shipment:
    """The given modules of medtrain, those of `api_names`, and each one that they import, directly or not."""
    homes = {name: getattr(medtrain, name).__module__ for name in sorted(api_names)}
    modules = [*modules, *homes.values()]
    # medtrain's own `__init__` offers the whole API, of which a bundle has only a part.
    exports = "".join(f"from {shipped_name(module)} import {name}\n" for name, module in homes.items())
    files = {f"{PACKAGE}/__init__.py": (_PACKAGE_SOURCE + exports).encode()}
    for module in sorted(filter(_is_own, _imported_by(modules, inside_functions=True))):
        path = _path_of(module)
        stem = shipped_name(module).replace(".", "/")
        name = f"{stem}/__init__.py" if path.name == "__init__.py" else f"{stem}.py"
        files[name] = with_shipped_imports(path.read_text(encoding="utf-8")).encode()
    # An import inside a function, such as that of a file format's library, is needed only by those who call it.
    needed = {module.partition(".")[0] for module in _imported_by(modules, inside_functions=False)}
    return Shipment(files, needed - sys.stdlib_module_names - {"medtrain"})


def _imported_by(modules: Iterable[str], inside_functions: bool) -> set[str]:
    """`modules` and all that they import. Only medtrain's modules are followed further."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module in found:
            continue
        found.add(module)
        if _is_own(module):
            tree = ast.parse(_path_of(module).read_bytes())
            waiting.append(module.rpartition(".")[0])
            waiting.extend(_imports_in(tree, inside_functions))
    return found


def _imports_in(node: ast.AST, inside_functions: bool) -> Iterator[str]:
    match node:
        case ast.If(test=ast.Name(id="TYPE_CHECKING")):
            return
        case ast.FunctionDef() if not inside_functions:
            return
        case ast.Import(names=names):
            yield from (alias.name for alias in names)
        case ast.ImportFrom(module=str(module), names=names):
            yield module
            # In `from package import name`, the name may be a module too.
            if module.partition(".")[0] == "medtrain" and _path_of(module).name == "__init__.py":
                yield from filter(find_spec, (f"{module}.{alias.name}" for alias in names))
    for child in ast.iter_child_nodes(node):
        yield from _imports_in(child, inside_functions)


def _is_own(module: str) -> bool:
    return module.startswith("medtrain.")


def _path_of(module: str) -> Path:
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"There is no source file for {module}.")
    return Path(spec.origin)
