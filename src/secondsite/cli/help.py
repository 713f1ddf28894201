"""Give each command's help an example, and make it the same under every version of Typer."""

from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from typer import Typer
from typer.core import TyperCommand


def example(words: str) -> str:
    return f"\b\nExample:\n  secondsite {words}"  # \b keeps it from being wrapped


def add_commands(group: Typer, examples: Mapping[Any, str]) -> None:
    """Add functions to a group as commands, each with the example that its help shows."""
    for function, words in examples.items():
        group.command(cls=_Command, epilog=example(words))(function)


class _Command(TyperCommand):
    """A command whose help avoids four faults of Typer.

    Flower requires Typer 0.20, which escapes brackets in plain help. Under Click 8.5 it also loses
    the help of arguments, and lists them a second time. Later versions put extra brackets around
    the names of arguments.
    """

    callback: Callable[..., None]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (own for own in self.params if own.param_type_name == "argument")
        return ["[OPTIONS]", *(str(argument.metavar) for argument in arguments)]

    def format_arguments(self, ctx: Any, formatter: Any) -> None:
        """Typer lists the arguments itself, before the options."""

    def get_help(self, ctx: Any) -> str:
        hints = get_type_hints(self.callback, include_extras=True)
        for parameter in self.params:
            vars(parameter)["help"] = hints[str(parameter.name)].__metadata__[0].help
        return super().get_help(ctx).replace("\\[", "[")
