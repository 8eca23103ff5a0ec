"""From a name as it is typed to a class and its file."""

import keyword
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import click

from mcp_cluster.declare.naming import words

_PART = re.compile(r"[A-Za-z][A-Za-z0-9 _-]*")
# Keeps the lines that hold the name within any linter's limit.
_LONGEST = 60


@dataclass(frozen=True, slots=True)
class Target:
    path: Path
    class_name: str
    slug: str

    @classmethod
    def parse(cls, name: str, kind: str) -> Self:
        parts = [part.strip() for part in re.split(r"[/\\]", name.strip().removesuffix(".py"))]
        if not all(map(_PART.fullmatch, parts)):
            raise click.ClickException(
                f"{name!r} is not a name. Start with a letter, use ASCII letters, digits, '-' and '_', and put any "
                "folders first, as in admin/user-guide."
            )
        if parts[:3] == ["app", "mcp", f"{kind}s"] and parts[3:]:
            del parts[:3]
        *folders, own = map(words, parts)
        if own[1:] and own[-1] == kind:
            own.pop()
        packages = ["_".join(folder) for folder in folders]
        if reserved := next(filter(keyword.iskeyword, packages), None):
            raise click.ClickException(f"{reserved!r} is a Python keyword, so that folder could not be imported.")
        slug = "/".join("-".join(each) for each in (*folders, own))
        if len(slug) > _LONGEST:
            raise click.ClickException(f"The name is too long. Keep it to {_LONGEST} characters.")
        path = Path("app", "mcp", f"{kind}s", *packages, f"{'_'.join(own)}_{kind}.py")
        return cls(path, "".join(word.capitalize() for word in (*own, kind)), slug)

    def write(self, project: Path, source: str) -> None:
        folders = [project / each for each in reversed(self.path.parents[:-1])]
        for folder in folders:
            shown = folder.relative_to(project)
            if not folder.resolve().is_relative_to(project.resolve()):
                raise click.ClickException(f"{shown} is a link that leads out of the project.")
            if folder.with_suffix(".py").exists() and not (folder / "__init__.py").exists():
                raise click.ClickException(f"Python cannot import both {shown}.py and {shown}/. Rename {shown}.py.")
        try:
            for folder in folders:
                if not folder.is_dir():
                    folder.mkdir()
                    (folder / "__init__.py").touch()
            with (project / self.path).open("x", encoding="utf-8") as file:
                file.write(source)
        except FileExistsError as error:
            taken = Path(error.filename).relative_to(project)
            raise click.ClickException(f"{taken} exists already, and is left as it is.") from None
        except OSError as error:
            raise click.ClickException(f"{self.path} cannot be written: {error.strerror}.") from None
