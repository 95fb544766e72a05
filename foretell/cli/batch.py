"""What `transcribe` and `describe` share: many inputs, several formats, and no result made twice."""

import functools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from foretell.api import interrupt
from foretell.api.errors import ForetellError, InputError, OptionError
from foretell.api.schema import option
from foretell.cli import files, terminal
from foretell.cli.command import ModelCommand
from foretell.cli.destination import SUBTITLES, Destination
from foretell.cli.folders import Input, Probe, find_inputs, result_stems
from foretell.cli.results import Format, History, Origin, ResultFile, ResultFiles, digest
from foretell.media.cues import SubtitleOptions
from foretell.services.runtime.notices import PipelineT

_NOT_SETTINGS = {"inputs", "format", "output", "overwrite", "server", "name", "device", "threads"}
_NOT_SETTINGS |= {"draft", "drafter", "draft_visual", "realtime", "hot_word", "hot_word_files"}
"""Options that do not shape a result, or do so only through another."""


@dataclass
class Task:
    """The work for one result: one input, or several that are taken together."""

    names: Sequence[str]
    to: Format | ResultFiles
    """The format of standard output, or the files to write."""
    label: str | None = None
    error: str | None = None
    """Why it has failed before its turn. That has been reported."""
    probed: bool = False


@dataclass(frozen=True, kw_only=True)
class BatchCommand(ModelCommand[PipelineT]):
    finishes_output = True

    inputs: tuple[str, ...]
    format: tuple[Format, ...] = option(
        (),
        "What to write: `text`, `json`, `srt` or `vtt`. Several, as in `srt,json`, need `-o`.",
        unset="text, or the suffix of `-o`",
        commas=True,
        metavar="FORMATS",
    )
    output: str = option(
        files.STDIO,
        "Write to this file, or to a file for each input in this folder. What is finished is skipped.",
        unset="standard output",
        flag="-o --output",
        is_path=True,
        metavar="FILE|FOLDER",
    )
    overwrite: bool = option(False, "With `-o`, replace the results that exist, even edited ones.")
    subtitles: SubtitleOptions

    def probe(self, name: str) -> object:
        """Raise `InputError` for an input that cannot be used, without loading the model."""
        raise NotImplementedError

    def process(self, task: Task) -> int:
        """Write one result, and return the exit status."""
        raise NotImplementedError

    def formats_of(self, name: str) -> Sequence[Format]:
        """Those of the formats that this input can have."""
        return self.destination.formats

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.inputs.count(files.STDIO) > 1:
            raise OptionError("standard input can be read only once")
        if not SUBTITLES & {*self.destination.formats} and SubtitleOptions.pick(self.given):
            raise OptionError("--max-line-width and --max-line-count apply to --format srt and vtt")
        if self.overwrite and self.destination.is_standard_output:
            raise OptionError("--overwrite needs -o")

    @functools.cached_property
    def destination(self) -> Destination:
        return Destination(self.output, self.format, several=self._several)

    @property
    def _several(self) -> bool:
        """Whether there may be more than one result."""
        return len(self.inputs) > 1 or any(map(files.is_folder, self.inputs))

    def find_in_folders(self, what: str, suffixes: Collection[str], probe: Probe | None) -> list[Input]:
        if any(map(files.is_folder, self.inputs)):
            interrupt.release()  # The search may be long, and no output has begun.
        return list(find_inputs(self.inputs, what, suffixes, probe))

    def run_tasks(
        self, groups: Sequence[Sequence[Input]], also_read: Sequence[str | Path] = (), *, probe: bool = True
    ) -> int:
        """Make a result for each group of inputs. A bad one stops no other; `probe` reports it first."""
        read = [*(each.name for group in groups for each in group), *also_read]
        read += files.model_files(self.model)
        files.protect_inputs(read)
        if printed := self.destination.is_standard_output:
            (kind,), labelled = self.destination.formats, self._several
            tasks = [_task(group, kind, group[0].name if labelled else None) for group in groups]
        else:
            interrupt.release()
            tasks = self._plan_files(groups, read)
        if len(tasks) > 1 and probe:
            interrupt.release()  # The list may be long. Its output is whole lines, so an empty one is valid.
            for task in tasks:
                self._probe_task(task)
        statuses = []
        for number, task in enumerate(tasks, 1):
            statuses.append(self.process(task))
            results = () if isinstance(task.to, str) else task.to.values()
            if written := ", ".join(str(file.path) for file in results if file.committed):
                terminal.say(terminal.plain(f"[{number}/{len(tasks)}] Wrote {written}"))
        if 1 in statuses and len(tasks) > 1 and not printed:
            terminal.say(f"{statuses.count(1)} of {len(tasks)} inputs failed.")
        return max(statuses, default=0)

    def _probe_task(self, task: Task) -> None:
        """Report a bad input at once. A pipe can be read only once, so it waits for its turn."""
        if task.error is None and files.can_reopen(task.names[0]):
            task.probed = True
            try:
                self.probe(task.names[0])
            except InputError as error:
                task.error = files.report_failure(task.names[0], error)

    def _plan_files(self, groups: Sequence[Sequence[Input]], read: Sequence[str | Path]) -> list[Task]:
        """The tasks that are not finished, each with those of its files that are due."""
        tasks, sound = [], {}
        for group in groups:
            if any(each.error for each in group):
                tasks.append(_task(group, {}))
            else:  # An input that is named twice has one result.
                sound[os.path.abspath(group[0].name)] = group  # noqa: PTH100 (links keep their names)
        stems, history = result_stems([group[0] for group in sound.values()]), History()
        planned = [
            (g, self._result_files(g, stem, history)) for g, stem in zip(sound.values(), stems, strict=True)
        ]
        written = (path for _, results in planned for f in results.values() for path in (f.path, f.partial))
        files.protect_inputs(read, *written)

        skipped, named = 0, self.destination.is_file
        for group, results in planned:
            try:
                due = {k: f for k, f in results.items() if self.overwrite or f.is_due(named=named)}
            except ForetellError as error:
                tasks.append(Task([group[0].name], {}, error=files.report_failure(group[0].name, error)))
                continue
            tasks += [_task(group, due)] if due else []
            skipped += not due
        if skipped:
            terminal.say(
                f"Skipping {skipped} of {len(planned)} inputs, whose results exist. See --overwrite."
            )
        if any(task.to for task in tasks):
            self.destination.prepare()
        return tasks

    def _result_files(self, group: Sequence[Input], stem: Path, history: History) -> ResultFiles:
        origin = Origin.of(self.modality.title, group)
        return {
            kind: ResultFile(
                self.destination.path(stem, kind), replace(origin, settings=self._settings[kind]), history
            )
            for kind in self.formats_of(group[0].name)
        }

    @functools.cached_property
    def _settings(self) -> Mapping[Format, str]:
        """For each format, a digest of the options on the command line that shape it."""
        digests = {}
        for kind in self.destination.formats:
            ignored = {*_NOT_SETTINGS, *(() if kind in SUBTITLES else SubtitleOptions.declared())}
            ignored |= set() if kind == "json" else {"words"}
            given = [(k, v) for k, v in sorted(self.given.items()) if k not in ignored and v != ()]
            digests[kind] = digest(ascii(given).encode())
        return digests


def _task(group: Sequence[Input], to: Format | ResultFiles, label: str | None = None) -> Task:
    task = Task([each.name for each in group], to, label)
    for each in group:
        if each.error is not None:
            task.error = files.report_failure(each.name, InputError(each.error))
    return task
