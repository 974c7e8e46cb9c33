"""Where a quantized model goes. It is written and checked in a hidden folder, and only then put in place."""

import filecmp
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from glob import escape
from itertools import count
from pathlib import Path
from typing import NamedTuple

from analyzer import QuantplanError
from analyzer.errors import listed

from ..files import PathLike
from .declarations import (
    CARD,
    MANIFEST,
    PLAN,
    SIZE,
    declare_all_in,
    declared_in,
    files_under,
    holds_only_a_collapse,
    is_data_of,
    is_inside,
    is_plan_of,
    is_signed,
    parts_pattern,
    plan_names,
    projector_name,
    signed,
)
from .guard import check_writable
from .scratch import Busy, is_free_for_scratch, owned, remove_if_dead, uninterrupted
from .staging import put_in_place, writing


class Family(NamedTuple):
    """The results that one -o stands for."""

    pattern: Path
    of_this_run: Sequence[PathLike]

    def others(self) -> list[Path]:
        """The files of the sizes that earlier runs wrote, and that this one leaves."""
        own = [Path(each) for each in self.of_this_run]
        taken = {*own, *(part for each in own for part in each.parent.glob(parts_pattern(each)))}
        names = "*".join(map(escape, self.pattern.name.split(SIZE)))
        found = (each for each in own[0].parent.glob(names) if each.name != projector_name(self.pattern))
        return sorted(each for each in found if each not in taken)


class Destination(ABC):
    """Refuses at once a path at which the result would harm a file that no earlier result of ours declared."""

    home: Path  # the folder that gets the files
    plan_path: Path

    def __init__(self, path: PathLike) -> None:
        check_writable(path)
        self.path, self._target = Path(path), Path(path).resolve()
        hidden = f".{self._target.name}.quantplan"
        self._beside = self._target.parent / hidden
        # A folder that exists may be on another disk than its parent.
        self.workspace = self._target / hidden if self._target.is_dir() else self._beside
        self._stage = self.workspace / "result"
        if not is_free_for_scratch(self.workspace):
            raise QuantplanError(f"Cannot write {path}: {self.workspace} is in the way. Move it away.")

    @property
    def takes_card(self) -> bool:
        """Whether the result gets a card without being asked."""
        return False

    @property
    @abstractmethod
    def staged(self) -> Path:
        """What to write instead of `path`."""

    @abstractmethod
    def final(self, staged: Path) -> Path:
        """Where a staged file will be, as the user would name it."""

    @abstractmethod
    def stage_plan(self, text: str, is_new: bool) -> bool:
        """Returns whether the plan will be kept with the result."""

    @abstractmethod
    def _declared(self) -> set[str]:
        """The names in `home` that belong to the earlier result."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Makes the workspace, which no other run can then have. Only Ctrl-C and SIGKILL leave it behind.

        A refusal keeps what they have left, since a mistake in the next command must not cost that.
        """
        outlives = (KeyboardInterrupt, QuantplanError) if self.workspace.exists() else (KeyboardInterrupt,)
        with ExitStack() as stack:
            with writing(self.path):
                if self.workspace != self._beside:
                    remove_if_dead(self._beside)
                try:
                    stack.enter_context(owned(self.workspace, outlives))
                except Busy:
                    raise QuantplanError(f"Another run is writing {self.path}. Wait, or choose another path.") from None
                shutil.rmtree(self._stage, ignore_errors=True)
                self._stage.mkdir()
            stack.callback(shutil.rmtree, self._stage, ignore_errors=True)
            yield

    def claim(self, patterns: Iterable[str]) -> None:
        """Refuses the files that have such names and are someone else's."""
        declared = self._declared()
        found = sorted(
            {path.relative_to(self.home).as_posix() for pattern in patterns for path in self.home.glob(pattern)}
        )
        if foreign := [name for name in found if name not in declared]:
            raise QuantplanError(
                f"Cannot write {self.path}: {self.home} holds {listed(foreign, 3)}, which quantplan did not write, or "
                "which has changed since. Choose another path, or move that away."
            )
        for name in declared:
            check_writable(self.home / name)

    def claim_copies(self, files: Mapping[str, Path]) -> None:
        """Of files that will come into `home` as they are, by name. An equal one that is there loses nothing."""
        for folder in {parent for name in files for parent in Path(name).parents[:-1]}:
            place = self.home / folder
            if os.path.lexists(place) and not (place.is_dir() and is_inside(self.home, f"{folder}/file")):
                raise QuantplanError(f"Cannot write {self.path}: {place} is a file or a link. Move it away.")
        self.claim(escape(name) for name, file in files.items() if not _are_equal(file, self.home / name))

    def commit(self) -> None:
        """The staged files take the place of the earlier result. Nothing stays of that, or of a collapsed one."""
        with writing(self.path), uninterrupted():
            if self.home.exists():
                self._replace_files()
            else:
                os.replace(self._stage, self.home)
            shutil.rmtree(self._aside(), ignore_errors=True)

    def _replace_files(self) -> None:
        names = sorted(files_under(self._stage), key=lambda name: name == PLAN)  # the weights go in first
        self.claim_copies({name: self._stage / name for name in names})
        declared = self._declared()
        for name in names:
            (self.home / name).parent.mkdir(parents=True, exist_ok=True)
            put_in_place(self._stage / name, self.home / name)
        for name in declared - set(names):
            (self.home / name).unlink(missing_ok=True)
            for folder in Path(name).parents[:-1]:
                with suppress(OSError):  # it holds something else
                    (self.home / folder).rmdir()

    @property
    def has_earlier_result(self) -> bool:
        return bool(self._declared())

    def set_aside(self, files: Iterable[Path]) -> list[Path]:
        """Puts all that is staged in a folder beside the earlier result. Returns where these files are then."""
        folder = self._aside()
        with writing(folder), uninterrupted():
            declare_all_in(self._stage, is_collapsed=True)
            shutil.rmtree(folder, ignore_errors=True)
            shutil.move(self._stage, folder)
        return [folder / file.relative_to(self._stage) for file in files]

    def _aside(self) -> Path:
        names = (f"{self._target.name}.collapsed{number if number > 1 else ''}" for number in count(1))
        folders = map(self._target.with_name, names)
        return next(each for each in folders if not os.path.lexists(each) or holds_only_a_collapse(each))


class FolderDestination(Destination):
    """`names` has patterns for all that a loader would take as part of the result."""

    def __init__(self, path: PathLike, names: Sequence[str]) -> None:
        super().__init__(path)
        if self._target.exists() and not self._target.is_dir():
            raise QuantplanError(f"Cannot write to {path}: it is a file. Give a folder, or a name such as model.onnx.")
        self.home, self.plan_path = self._target, self.path / PLAN
        self.claim([*names, MANIFEST])

    @property
    def staged(self) -> Path:
        return self._stage

    def final(self, staged: Path) -> Path:
        return self.path / staged.relative_to(self._stage)

    @property
    def takes_card(self) -> bool:
        """Unless it has one that the user has written or edited."""
        return CARD in self._declared() or not os.path.lexists(self.home / CARD)

    def stage_plan(self, text: str, is_new: bool) -> bool:
        (self._stage / PLAN).write_bytes(text.encode())
        return True

    def commit(self) -> None:
        with writing(self.path):
            declare_all_in(self._stage)
        super().commit()

    def _declared(self) -> set[str]:
        return declared_in(self.home)


class FileDestination(Destination):
    """The file itself may be anyone's, since the user has named it. Those beside it may not."""

    def __init__(self, path: PathLike, family: Family | None = None) -> None:
        super().__init__(path)
        if os.fspath(path).endswith(os.sep) or (self._target.exists() and not self._target.is_file()):
            raise QuantplanError(f"Cannot write {path}: it is a folder or a device. Give a file name.")
        self.home, name = self._target.parent, self._target.name
        self._data = self.home / f"{name}.data"
        self._family = family or Family(self.path, [path])
        self._projector = self.home / projector_name(self._family.pattern)
        self._plans = [self.home / each for each in plan_names(self._target)]
        is_free = not os.path.lexists(self._plans[0]) or is_plan_of(self._plans[0], name)
        self.plan_path = self.final(self._plans[0 if is_free else 1])
        self.claim(map(escape, (self._data.name, self.plan_path.name)))

    @property
    def staged(self) -> Path:
        return self._stage / self._target.name

    def final(self, staged: Path) -> Path:
        if staged.name == self._target.name:
            return self.path
        return (self._target if self.path.is_symlink() else self.path).with_name(staged.name)

    def claim_copies(self, files: Mapping[str, Path]) -> None:
        new, others = files.get(self._projector.name), self._family.others()
        if new and others and is_signed(self._projector) and not _are_equal(new, self._projector):
            raise QuantplanError(
                f"Cannot write {self.path}: {self._projector.name} is another model's, and {others[0].name} needs it. "
                "Choose another path, or remove both."
            )
        super().claim_copies(files)

    def stage_plan(self, text: str, is_new: bool) -> bool:
        """The user has a plan that is not new, so it is written only in place of the earlier result's."""
        if is_kept := is_new or self.plan_path.exists():
            (self._stage / self.plan_path.name).write_bytes(signed(text.encode(), self._target.name))
        return is_kept

    @property
    def has_earlier_result(self) -> bool:
        return self._target.exists() or any(map(is_signed, self.home.glob(parts_pattern(self._target))))

    def _declared(self) -> set[str]:
        plans = [path for path in self._plans if is_plan_of(path, self._target.name)]
        data = [self._data] if is_data_of(self._data, self._target) else []
        projector = [] if self._family.others() else [self._projector]
        companions = filter(is_signed, (*projector, *self.home.glob(parts_pattern(self._target))))
        return {path.name for path in (self._target, *plans, *data, *companions)}


def _are_equal(one: Path, other: Path) -> bool:
    return os.path.isfile(other) and filecmp.cmp(one, other, shallow=False)
