"""Other samplers' files."""

import sys

import emcee
import numpy as np
import pytest
from oracle import assert_close

import likelihood_engine as le
from likelihood_engine.io import read_events, read_table

STAN = "# num_warmup = 4\n# save_warmup = {}\n# thin = 2\nlp__,accept_stat__,x\n{}"


def test_an_emcee_run_that_was_stopped(tmp_path, monkeypatch):
    backend = emcee.backends.HDFBackend(tmp_path / "chain.h5")
    sampler = emcee.EnsembleSampler(6, 2, lambda x: -x @ x, backend=backend)
    steps = sampler.sample(np.random.default_rng(0).normal(size=(6, 2)), iterations=100)
    taken = np.concatenate([next(steps).coords.copy() for _ in range(2)])
    assert_close(
        read_table(tmp_path / "chain.h5", names=["m", "q"]), {"m": taken[:, 0], "q": taken[:, 1]}
    )
    monkeypatch.setitem(sys.modules, "emcee.backends", None)
    with pytest.raises(ImportError, match=r"chain\.h5 is an emcee chain, which needs emcee"):
        read_table(tmp_path / "chain.h5")


@pytest.mark.parametrize(
    ("saved", "rows", "word"),
    [
        (
            "true",
            "0,1,9\n0,1,9\n# Adaptation terminated\n0,1,1.5\n0,1,2.5\n# Elapsed Time\n",
            "2 rows of warm-up",
        ),
        ("1", "0,1,9\n0,1,9\n0,1,1.5\n0,1,2.5\n", "2 rows of warm-up"),
        ("0", "# Adaptation terminated\n0,1,1.5\n0,1,2.5\n0,1,3.", "an unfinished row"),
    ],
)
def test_stan_without_its_warm_up(tmp_path, saved, rows, word):
    (tmp_path / "output.csv").write_text(STAN.format(saved, rows))
    with pytest.warns(UserWarning, match=word):
        assert read_table(tmp_path / "output.csv")["x"].tolist() == [1.5, 2.5]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("name", "header"),
    [("run.1.txt", "#  weight  minuslogpost  x  r\n"), ("run_1.txt", ""), ("run.txt", "")],
    ids=["Cobaya", "GetDist", "PolyChord"],
)
def test_weighted_chains_are_weighted(tmp_path, name, header):
    (tmp_path / name).write_text(header + " 9.0E+00 1.5 0 7\n 1 1.5 2 7\n 0 1.5 5 7\n")
    if not header:
        (tmp_path / "run.paramnames").write_text("x\tx_0\nr*\t\\rho\n")
    assert list(read_table(tmp_path / name)) == ["weight", "minuslogpost", "x", "r"]
    events = read_events(tmp_path / name, log_ref_prior=0.0, columns=["x"])
    assert_close(le.Likelihood(lambda a, s: a * s["x"], events, 1.0)(1.0), 0.494029, 1e-6)


@pytest.mark.parametrize(
    "text",
    ["event,x\n\u00a0007,1\n007\u00a0,2\n", '{"event": ["\u00a0007", "007"], "x": ["1", "2"]}'],
)
def test_no_break_spaces_around_a_name(tmp_path, text):
    (tmp_path / "long").write_text(text, encoding="utf-8")
    events = read_events(tmp_path / "long", log_ref_prior=0.0, event_column="event")
    assert (events.names, events.counts.tolist()) == (("007",), [2])
