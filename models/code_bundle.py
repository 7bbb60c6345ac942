"""A user's Python file with the sibling modules that it imports, loaded from memory.

They are imported as a separate package, so their names cannot conflict with installed modules.
"""

import ast
import builtins
import hashlib
import importlib
import linecache
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import decode_source
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, Self

from pydantic import BaseModel

from gradchord.config.errors import GradchordError, UserError, suggest_name

MAX_BUNDLE_BYTES = 10_000_000
PACKAGE_PREFIX = "gradchord_code_"


class CodeBundle(BaseModel):
    # The field names are serialized and hashed into `digest`, so they are part of the stored format.
    folder: str
    entry: str
    files: dict[str, str]

    @classmethod
    def from_entry_file(cls, path: Path) -> Self:
        """Collect only imported modules, because the directory may also contain private files."""
        if not path.is_file():
            raise UserError(f"There is no file {path}.")
        files: dict[str, str] = {}
        pending_names = [path.name]
        while pending_names:
            file = path.parent / (name := pending_names.pop())
            if name in files or not file.is_file():
                continue
            if file.stat().st_size + sum(map(len, files.values())) > MAX_BUNDLE_BYTES:
                raise UserError(f"{path} and its modules exceed the limit of {MAX_BUNDLE_BYTES // 10**6} MB.")
            with wrap_user_errors(f"{file} is not valid Python"):
                files[name] = decode_source(file.read_bytes())
                pending_names += _iter_imported_files(ast.parse(files[name], file), name)
        return cls(folder=str(path.parent), entry=path.stem, files=dict(sorted(files.items())))

    def find_edited_files(self) -> list[str]:
        """Return the files that exist locally and differ from the bundled source."""
        edited_files = []
        for name, text in self.files.items():
            with suppress(OSError, SyntaxError, UnicodeError):
                if decode_source(Path(self.folder, name).read_bytes()) != text:
                    edited_files.append(name)
        return edited_files

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def load_attribute(self, name: str) -> Any:
        """Import the entry module, once per process, and return its attribute `name`."""
        package = PACKAGE_PREFIX + self.digest[:16]
        if package not in sys.modules:
            sys.meta_path.insert(0, _BundleImporter(package, self))
        with wrap_user_errors(f"{self.entry}.py failed to load"):
            module = importlib.import_module(f"{package}.{self.entry}")
        if not hasattr(module, name):
            defined_names = [
                key
                for key, value in vars(module).items()
                if getattr(value, "__module__", "") == module.__name__
            ]
            raise UserError(f"{self.entry}.py defines no '{name}'. {suggest_name(name, defined_names)}")
        return getattr(module, name)


@contextmanager
def wrap_user_errors(message: str) -> Iterator[None]:
    """Convert an exception to `UserError`, with a traceback that starts at the user's code."""
    try:
        yield
    except GradchordError:
        raise
    except Exception as error:
        raise UserError(f"{message}:", format_user_traceback(error)) from None


def format_user_traceback(error: Exception) -> str:
    """Format the traceback from the first frame of user code, or only the exception if there is none."""
    frames = error.__traceback__
    while frames and not frames.tb_frame.f_globals.get("__name__", "").startswith(PACKAGE_PREFIX):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames, chain=False)
    return "".join(line for line in lines if __file__ not in line).rstrip()


def _iter_imported_files(tree: ast.AST, importer_path: str) -> Iterator[str]:
    """Yield every file that an import statement could refer to, whether or not it exists."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [*PurePosixPath(importer_path).parts[: -node.level]] if node.level else []
            modules = [
                [*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names
            ]
        else:
            continue
        for parts in modules:
            for end in range(1, len(parts) + 1):
                yield from (f"{'/'.join(parts[:end])}{suffix}" for suffix in (".py", "/__init__.py"))


class _BundleImporter(MetaPathFinder, Loader):
    def __init__(self, package: str, code: CodeBundle) -> None:
        self._package, self._code = package, code
        self._siblings = {name.partition("/")[0].removesuffix(".py") for name in code.files}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, submodule = name.partition(".")
        stem, files = submodule.replace(".", "/"), self._code.files
        is_package = not stem or any(file.startswith(f"{stem}/") for file in files)
        if package != self._package or not (is_package or f"{stem}.py" in files):
            return None
        return ModuleSpec(
            name, self, origin=f"{stem}/__init__.py" if is_package else f"{stem}.py", is_package=is_package
        )

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        if source := self._code.files.get(module.__spec__.origin):
            file = module.__file__ = str(Path(self._code.folder, module.__spec__.origin))
            linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import_module}
            exec(compile(source, file, "exec"), vars(module))

    def _import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        top_level_name = name.partition(".")[0]
        if level or top_level_name not in self._siblings:
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(f"{self._package}.{name}", globals, locals, fromlist)
        return module if fromlist else sys.modules[f"{self._package}.{top_level_name}"]
