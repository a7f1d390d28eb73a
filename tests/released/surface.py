"""The public surface as plain data. ``python surface.py > FILE`` records that of a release."""

import argparse
import collections
import dataclasses
import inspect
import json
import types
import typing

import likelihood_engine as le
from likelihood_engine._cli import config, main


def _arguments(function):
    def default(value):
        return None if value is inspect.Parameter.empty else repr(value)

    given = inspect.signature(function).parameters.values()
    return [[x.name, x.kind.name, default(x.default)] for x in given if x.name != "self"]


def _members(kind):
    inherited = {*dir(tuple), *dir(Exception)}
    names = {*dir(kind), *inspect.get_annotations(kind)} - inherited
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in names if not name.startswith("_"))


def python_names():
    """Every public name, with its arguments if it can be called."""
    found = {}
    for prefix, module in {"": le, "analysis.": le.analysis, "gw.": le.gw, "io.": le.io}.items():
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isfunction(value):
                found[prefix + name] = _arguments(value)
            elif inspect.isclass(value):
                is_tuple = issubclass(value, tuple)
                found[prefix + name] = _arguments(value if is_tuple else value.__init__)
                for member in _members(value):
                    method = getattr(value, member, None)
                    arguments = _arguments(method) if inspect.isroutine(method) else None
                    found[f"{prefix}{name}.{member}"] = arguments
    return found


def flags(parser=None, command=""):
    found = {}
    for action in (parser or main._parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, own in action.choices.items():
                found |= flags(own, f"{name} ")
            continue
        for flag in action.option_strings or [action.dest]:
            found[command + flag] = {
                "required": action.required,
                "default": repr(action.default),
                "choices": list(action.choices or ()),
            }
    return found


def _options(hint):
    """The types, the values and the tables that an annotation allows."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [option for argument in arguments for option in _options(argument)]
    if origin is typing.Literal:
        return list(arguments)
    # A number may be written as a whole one.
    return [hint] if origin is dict else [int, float] if hint is float else [origin or hint]


def config_keys(table=config.Config, prefix=""):
    """Each key with the types or the values that it takes."""
    found = collections.defaultdict(list)
    for key, field in table.model_fields.items():
        for option in _options(field.annotation):
            inner, place = (typing.get_args(option) or [None])[-1], f"{prefix}{key}.*."
            inner, place = (inner, place) if inner else (option, f"{prefix}{key}.")
            if inspect.isclass(inner) and issubclass(inner, config.Section):
                for name, options in config_keys(inner, place).items():
                    found[name] += options
            else:
                found[prefix + key].append(getattr(option, "__name__", option))
    return dict(found)


if __name__ == "__main__":
    groups = {"python": python_names(), "flags": flags(), "config": config_keys()}
    lines = [
        f" {json.dumps(group)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in entries.items())
        + "\n }"
        for group, entries in groups.items()
    ]
    print('{\n "format_version": 1,\n' + ",\n".join(lines) + "\n}")
