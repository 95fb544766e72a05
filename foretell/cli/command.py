"""The base of the commands, which turns declared options into typer's flags and back into dataclasses."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import GenericAlias
from typing import Annotated, Any, ClassVar, Generic, Self, cast

import typer

import foretell
from foretell.api import interrupt
from foretell.api.errors import OptionError
from foretell.api.modalities import Modality
from foretell.api.options import ModelOptions
from foretell.api.schema import REQUIRED, Option, Options, option
from foretell.cli import terminal
from foretell.services.runtime.notices import PipelineT, describe


@dataclass(frozen=True, kw_only=True)
class Command(Options):
    """A command's arguments. Its flags are its own options, and those of each field that holds `Options`."""

    finishes_output: ClassVar[bool] = False
    """Ctrl-C waits until the command has an output to finish, so that even an early one leaves valid JSON."""

    given: Mapping[str, Any]
    """The values on the command line, by option name."""
    resources: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Closed when the command ends."""

    def run(self) -> int:
        """Do the work, and return the exit status."""
        raise NotImplementedError

    @classmethod
    def flags(cls) -> dict[str, Option]:
        return flags_of(cls, *cls._groups().values())

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        groups = {name: group.from_values(given) for name, group in cls._groups().items()}
        return cls.from_values(given, given=given, **groups)

    @classmethod
    def _groups(cls) -> dict[str, type[Options]]:
        return {
            f.name: f.type for f in fields(cls) if isinstance(f.type, type) and issubclass(f.type, Options)
        }

    @classmethod
    def callback(cls) -> Callable[..., None]:
        """A function for typer, which reads the flags from its signature. A flag that is left out is None."""
        flags = cls.flags()

        def callback(**values: Any) -> None:
            if not cls.finishes_output:
                interrupt.release()
            given = {name: _parse(flags[name], value) for name, value in values.items() if value is not None}
            command = cls.from_flags(given)
            with command.resources:
                raise typer.Exit(command.run())

        parameters = [_parameter(flag) for flag in flags.values()]
        vars(callback)["__signature__"] = inspect.Signature(parameters)
        callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return callback


@dataclass(frozen=True, kw_only=True)
class ModelCommand(Command, Generic[PipelineT]):
    """A command that runs a model, either in this process or on a server."""

    modality: ClassVar[Modality]

    server: str | None = option(
        None, "Use this server's model. For TLS, `grpcs://HOST:PORT`.", metavar="HOST:PORT"
    )
    model: ModelOptions

    @classmethod
    def flags(cls) -> dict[str, Option]:
        """One `--draft` stands for both the request's `draft` and the model's `drafter`."""
        modality = cls.modality
        flags = {name: flag for name, flag in super().flags().items() if flag.applies_to(modality.name)}
        flags.pop("drafter", None)
        flags["model"] = replace(flags["model"], help=modality.models, unset=modality.default_model)
        drafts = "; or ".join(filter(None, [", ".join(f"`{d}`" for d in modality.drafts), modality.drafters]))
        text = f"{drafts}. {flags['draft'].help}"
        flags["draft"] = replace(flags["draft"], help=text, type=str, is_path=True, metavar="NAME")
        return dict(sorted(flags.items(), key=lambda item: item[0] in ("server", *ModelOptions.declared())))

    @classmethod
    def from_flags(cls, given: dict[str, Any]) -> Self:
        if "server" in given and (names := [*ModelOptions.pick(given)]):
            flag = flag_name(ModelOptions.declared()[names[0]])
            raise OptionError(f"{flag} cannot be used with --server: give it to `foretell serve`")
        if (draft := given.get("draft", "auto")) not in cls.modality.drafts:
            if "server" in given:
                raise OptionError(
                    f"with --server, --draft is one of {', '.join(cls.modality.drafts)}, not {draft!r}:"
                    " give a file or a model to `foretell serve`"
                )
            check_drafter(cls.modality, draft)
            given["drafter"] = given.pop("draft")
        return super().from_flags(given)

    @functools.cached_property
    def engine(self) -> "foretell.Client | PipelineT":
        """The server's client, or the pipeline. It is loaded on first use, so a bad input costs no model."""
        if self.server is not None:
            self.resources.enter_context(client := foretell.Client(self.server))
            return client
        pipeline: PipelineT = getattr(foretell, self.modality.pipeline)(self.model)
        self.resources.enter_context(cast(contextlib.AbstractContextManager[object], pipeline))
        terminal.say(describe(pipeline.info))
        return pipeline


def check_drafter(modality: Modality, name: str) -> None:
    """Refuse a `--draft` that can only be a mistyped choice, so that it is not looked for on the hub."""
    choices = f"one of a request's {', '.join(modality.drafts)}"
    if not modality.drafters:
        raise OptionError(f"--draft {name!r} is not {choices}, and {modality.title} takes no drafter file")
    if "/" not in name and not os.path.lexists(name):
        raise OptionError(f"--draft {name!r} is not {modality.drafters}, nor {choices}")


def flags_of(*classes: type[Options]) -> dict[str, Option]:
    """The options of these classes that are on the command line, by name."""
    return {name: each for cls in classes for name, each in cls.declared().items() if each.flag is not None}


def flag_name(option: Option) -> str:
    """How the command line spells an option."""
    return option.flag.split()[-1] if option.flag else "--" + option.name.replace("_", "-")


def _parameter(option: Option) -> inspect.Parameter:
    """The parameter from which typer makes an option's flag, or its positional argument."""
    name, text, metavar = flag_name(option), option.help, option.metavar
    value_type = str if option.commas else option.type
    if option.is_tuple and not (option.commas and option.type in (int, float)):  # A vector is one value.
        value_type, text = GenericAlias(list, value_type), text + " Repeatable." * name.startswith("-")
    if option.default_text:
        text += f" [default: {option.default_text}]"
    if name.startswith("-"):
        spellings = [f"{name}/--no-{name[2:]}"] if option.default is True else (option.flag or name).split()
        metavar = metavar or ("FILE" if option.is_path or option.type is Path else None)
        info = typer.Option(*spellings, help=text, metavar=metavar, show_default=False)
    else:
        info = typer.Argument(help=text, metavar=name, show_default=False)
    default = inspect.Parameter.empty if option.default is REQUIRED else None
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[value_type, info]
    )


def _parse(option: Option, value: Any) -> Any:
    """Split a comma-separated value, and validate under the flag's name. A list of words may be empty."""
    if option.commas:
        try:
            if option.type in (int, float):
                value = [option.type(part) for part in value.split(",")]
            else:
                value = [part.strip() for each in value if each for part in each.split(",")]
        except ValueError:
            numbers = "whole numbers" if option.type is int else "numbers"
            raise OptionError(
                f"{flag_name(option)} takes {numbers} with commas between, not {value!r}"
            ) from None
    return option.validate(value, flag_name(option))
