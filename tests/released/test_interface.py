"""A program written against a release keeps working: the surface may grow, and never shrink."""

import json
import pathlib

import pytest
import surface

from likelihood_engine._inference.samplers import SAMPLERS

RELEASES = sorted(pathlib.Path(__file__).parent.glob("surface-*.json"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.stem)
def released(request):
    return json.loads(request.param.read_text())


def test_there_is_a_release_to_compare_with():
    assert RELEASES


def test_names_and_arguments(released):
    now = surface.python_names()
    assert not set(released["python"]) - set(now)
    for name, before in released["python"].items():
        if before is None:
            continue
        by_position = [x for x in before if "POSITIONAL" in x[1]]
        assert now[name][: len(by_position)] == by_position, name
        # Where none are given, hard edges are now searched for. The changelog says so.
        kept = [x for x in before if (name, x[0]) != ("sample", "hard_edges")]
        assert all(argument in now[name] for argument in kept), name
        assert all(x[2] is not None for x in now[name] if x not in before), name


def test_flags(released):
    now = surface.flags()
    for flag, before in released["flags"].items():
        assert now[flag]["default"] == before["default"], flag
        allowed = SAMPLERS if flag == "run --sampler" else now[flag]["choices"]
        assert set(before["choices"]) <= set(allowed), flag
        assert before["required"] or not now[flag]["required"], flag
    commands = {flag.split()[0] for flag in released["flags"]}
    added = [flag for flag in now if flag not in released["flags"] and flag.split()[0] in commands]
    assert not [flag for flag in added if now[flag]["required"]]


def test_config_keys(released):
    now = surface.config_keys()
    for key, before in released["config"].items():
        assert set(before) <= set(now[key]), key
