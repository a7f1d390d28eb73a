"""The public surface as plain data. ``python surface.py > FILE`` records that of a release."""

import argparse
import dataclasses
import inspect
import json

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


def config_keys(rules=config._KEYS, table=""):
    """Each key with the types or the values that it takes."""
    found = {}
    for key, rule in rules.items():
        if isinstance(rule, dict):
            found |= config_keys(rule, f"{table}{key}.")
        else:
            options = rule if isinstance(rule, list | tuple) else [rule]
            found[table + key] = [getattr(option, "__name__", option) for option in options]
    return found


if __name__ == "__main__":
    groups = {"python": python_names(), "flags": flags(), "config": config_keys()}
    lines = [
        f" {json.dumps(group)}: {{\n"
        + ",\n".join(f"  {json.dumps(name)}: {json.dumps(x)}" for name, x in entries.items())
        + "\n }"
        for group, entries in groups.items()
    ]
    print('{\n "format_version": 1,\n' + ",\n".join(lines) + "\n}")
