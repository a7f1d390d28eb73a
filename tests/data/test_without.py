import numpy as np
import pytest
from oracle import PARAMS, assert_close, gaussian, gaussian_numpy, mesh, ragged, reference
from scipy.special import log_softmax

import likelihood_engine as le

NAMES = ["GW150914", "GW190521_030229", "GW190521_074359", "GW190814"]
TABLES = [{"x": x} for x in ragged([5, 40, 9, 17])]
WEIGHTS = [np.sin(table["x"]) for table in TABLES]


def model(p, s):
    return gaussian(p, s["x"] - s["shift"])


def test_the_rest_keep_their_samples_weights_and_data():
    events = le.Events(
        TABLES,
        log_ref_prior=lambda table: table["x"],
        log_weights=WEIGHTS,
        names=NAMES,
        event_data={"shift": np.arange(4.0)},
    )
    rest = events.without(NAMES[0]).without([NAMES[2]])
    assert (rest.names, len(events)) == ((NAMES[1], NAMES[3]), 4)
    logs = [
        gaussian_numpy(PARAMS, table["x"] - shift) - table["x"] + log_softmax(w) + np.log(len(w))
        for shift, (table, w) in enumerate(zip(TABLES, WEIGHTS))
    ]
    assert_close(le.Likelihood(model, rest, PARAMS, mesh=mesh(3))(PARAMS), reference(logs[1::2])[0])
    with pytest.raises(ValueError, match=r"no event 'GW190521' .* 'GW190521_030229', 'GW190521_07"):
        events.without(["GW190521"])
    with pytest.raises(ValueError, match="every event"):
        events.without(NAMES)


def test_a_file_that_is_left_out_may_be_unfit_and_the_others_keep_their_subsample(tmp_path):
    for name, table in zip(NAMES, TABLES):
        np.savetxt(tmp_path / f"{name}.csv", table["x"], header="x", comments="")

    def terms(**options):
        events = le.io.read_events(tmp_path, log_ref_prior=0.0, subsample=4, seed=0, **options)
        built = le.Likelihood(lambda p, s: gaussian(p, s["x"]), events, PARAMS, mesh=mesh(1))
        return built.diagnostics(PARAMS).event_log_likelihood

    whole = terms()
    (tmp_path / f"{NAMES[0]}.csv").write_text("y\n1\n")
    assert_close(terms(exclude=NAMES[:1], columns=["x"]), whole[1:])
    with pytest.raises(ValueError, match=r"no event 'GW15091' .* are 'GW150914'"):
        terms(exclude=["GW15091", NAMES[0]])
