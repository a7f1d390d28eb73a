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


def samples_of(events, index=0):
    piece = events._source.read(index, 0, events.counts[index])
    return piece.columns["x"], None if piece.log_weights is None else np.exp(piece.log_weights)


COBAYA = "# weight minuslogpost x\n"


@pytest.mark.parametrize(("form", "header"), [("{}.{}.txt", COBAYA), ("{}_{}.txt", "")])
def test_the_chains_of_one_fit_are_one_event(tmp_path, form, header):
    for root, chain in [("planet", 1), ("planet", 2), ("star", 1), ("star", 2)]:
        (tmp_path / form.format(root, chain)).write_text(f"{header}{chain} 0.5 {chain}.5\n")
        (tmp_path / f"{root}.paramnames").write_text("x\n")
    listed = {"planet": sorted(tmp_path.glob("planet*txt")), "star": f"{tmp_path}/star*"}
    for files in (tmp_path, f"{tmp_path}/*.txt", listed):
        events = read_events(files, log_ref_prior=0.0)
        assert events.names == ("planet", "star")
        assert_close(samples_of(events, 1), (np.array([1.5, 2.5]), np.array([1, 2])))


def test_stans_numbered_files_are_told_apart_by_their_chains(tmp_path):
    def written(*ids):
        for number, chain in enumerate(ids, 1):
            (tmp_path / f"fit_{number}.csv").write_text(
                f"{chain}lp__,accept_stat__,x\n0,1,{number}.5\n"
            )
        return sorted(tmp_path.iterdir())

    for files in (written("", ""), written("# id = 1\n", "# id = 2\n")):
        with pytest.raises(ValueError, match=r"look like the output of one fit.*mapping"):
            read_events(files, log_ref_prior=0.0)
    assert samples_of(read_events({"planet": files}, log_ref_prior=0.0))[0].tolist() == [1.5, 2.5]
    assert len(read_events(written("# id = 1\n", "# id = 1\n"), log_ref_prior=0.0)) == 2


def test_a_nested_samplers_files_never_count_equally(tmp_path):
    np.savetxt(tmp_path / "run_dead-birth.txt", [[1.0, -9, -1e30], [2, -5, -9]])
    with pytest.raises(ValueError, match=r"nested sampler's points.*Read run\.txt"):
        read_events(tmp_path / "run_dead-birth.txt", log_ref_prior=0.0)
    weights = np.arange(1, 31) / 465
    np.savetxt(tmp_path / "run.txt", np.transpose([weights, weights, weights]))
    with pytest.raises(ValueError, match=r"column 'column_0'.*log_weights"):
        read_events(tmp_path / "run.txt", log_ref_prior=0.0)


@pytest.mark.parametrize(("labels", "separator"), [("", ";"), ("labels,,$x$,$\\ln L$\n", ",")])
def test_anesthetics_rows_of_names_labels_and_weights(tmp_path, labels, separator):
    (tmp_path / "run.csv").write_text(
        f",,x,logL\n{labels},weights,,\n0,0.25,1.5,-3\n1,0.75,2.5,-2\n".replace(",", separator)
    )
    events = read_events(tmp_path / "run.csv", log_ref_prior=0.0)
    assert_close(samples_of(events), (np.array([1.5, 2.5]), np.array([0.25, 0.75])))


@pytest.mark.parametrize("is_stated", [True, False])
def test_a_tempered_chain_is_cooled(tmp_path, is_stated):
    x = np.random.default_rng(0).normal(0, 2, 20_000)
    columns = {"weight": x**0, "minuslogpost": (x**2 / 2 + 3) / 4, "x": x}
    if is_stated:
        (tmp_path / "run.updated.yaml").write_text("sampler:\n  mcmc:\n    temperature: 4\n")
    else:
        columns |= {"minuslogprior": 3 * x**0, "chi2": x**2}
    np.savetxt(tmp_path / "run.1.txt", np.transpose([*columns.values()]), header=" ".join(columns))
    x, weights = samples_of(read_events(tmp_path / "run.1.txt", log_ref_prior=0.0))
    assert np.average(x**2, weights=weights) ** 0.5 == pytest.approx(1, abs=0.02)


def test_a_chain_that_plainly_begins_with_its_burn_in(tmp_path):
    x = np.append(np.linspace(50, 0, 100), np.random.default_rng(0).normal(size=900))
    np.savetxt(tmp_path / "run.1.txt", np.transpose([x**0, x**2 / 2, x]), header=COBAYA[2:-1])
    with pytest.raises(ValueError, match=r"run\.1\.txt begins with its burn-in.*Give burn_in"):
        read_events(tmp_path, log_ref_prior=0.0)
    assert_close(samples_of(read_events(tmp_path, log_ref_prior=0.0, burn_in=0.2))[0], x[200:])


def test_an_emcee_group_that_was_never_used_is_passed_over(tmp_path):
    emcee.backends.HDFBackend(tmp_path / "planet.h5", name="spare").reset(6, 1)
    backend = emcee.backends.HDFBackend(tmp_path / "planet.h5")
    sampler = emcee.EnsembleSampler(6, 1, lambda x: -x @ x, backend=backend)
    sampler.run_mcmc(np.random.default_rng(0).normal(size=(6, 1)), 3)
    events = read_events(tmp_path / "planet.h5", log_ref_prior=0.0, names=["x"])
    assert events.names == ("planet",)
    assert_close(samples_of(events)[0], backend.get_chain(flat=True)[:, 0])
