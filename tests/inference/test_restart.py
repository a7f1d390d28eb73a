import contextlib
import errno
import os
import signal

import filelock
import jax
import numpy as np
import pytest
import xarray as xr
from numpyro.distributions import Normal, Uniform
from oracle import mesh
from problems import X, location, normal_mean

import likelihood_engine as le
from likelihood_engine._cli.main import main
from likelihood_engine._inference import pointwise
from likelihood_engine._inference.mcmc.sampler import ChainSampler
from likelihood_engine._inference.mcmc.stages import CurvatureStage
from likelihood_engine._store import identity
from likelihood_engine.analysis import _summary as summary

pytestmark = pytest.mark.filterwarnings("ignore::likelihood_engine.ConvergenceWarning")
NUTS, FLOW = le.NUTS(warmup=40), le.FlowMC(warmup=40, training_steps=5, flow_layers=1)


def run(output, posterior=None, **changes):
    options = {"sampler": NUTS, "key": jax.random.key(0), "chains": 2, "draws": 30} | changes
    return le.sample(posterior or normal_mean(), output=output, progress=False, **options)


def assert_same_draws(a, b):
    for group in ("posterior", "sample_stats", "log_likelihood"):
        assert a[group].equals(b[group])


def saved_iterations(folder):
    with np.load(folder / "checkpoint.npz") as arrays:
        return arrays["state/run/iterations"]


def act_at(patch, iteration, action):
    step = ChainSampler.step

    def watched(self, state, request):
        if state.run.iterations == iteration:
            action()
        state.run.chunk = 1
        return step(self, state, request)

    patch.setattr(ChainSampler, "step", watched)


@pytest.mark.parametrize("sampler", [NUTS, le.HMC(warmup=40), FLOW])
def test_a_broken_run_ends_with_the_draws_of_an_unbroken_one(sampler, tmp_path):
    handler = signal.getsignal(signal.SIGTERM)
    for iteration, number, stop in [
        (19, signal.SIGTERM, SystemExit),
        (45, signal.SIGINT, KeyboardInterrupt),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(stop):
            act_at(patch, iteration, lambda number=number: os.kill(os.getpid(), number))
            run(tmp_path, sampler=sampler)
        assert saved_iterations(tmp_path) == iteration + 1
    assert signal.getsignal(signal.SIGTERM) == handler
    run(tmp_path, sampler=sampler, draws=20)
    assert_same_draws(run(tmp_path, sampler=sampler), run(None, sampler=sampler))


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    def write_a_part(file, **arrays):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="Free some space"):
        act_at(patch, 5, lambda: patch.setattr(np, "savez", write_a_part))
        run(tmp_path, checkpoint_seconds=0)
    assert saved_iterations(tmp_path) == 5
    (tmp_path / "checkpoint.npz.partial").write_bytes(b"as a kill in mid-write leaves it")
    assert_same_draws(run(tmp_path), run(None))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    run(folder)
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"posterior": {"x": X + 1e-9}}, "checksum of the sample array of the events"),
        ({"posterior": {"x": X[1:]}}, "number of events was 12 and is now 11"),
        ({"posterior": {"model": lambda p, x: 1.001 * location(p, x)}}, "the model has changed"),
        ({"posterior": {"prior": Normal(0.0, 2.1)}}, "the prior has changed"),
        ({"posterior": {"max_variance": 3}}, "max_variance was None and is now 3"),
        ({"sampler": le.NUTS(warmup=41)}, "warmup was 40 and is now 41"),
        ({"sampler": FLOW}, "sampler was 'NUTS'"),
        ({"key": jax.random.key(1)}, "the seed"),
        ({"chains": 3}, "chains was 2"),
        ({"initial": {"mu": 1.0}}, "whether initial is given"),
        ({"hard_edges": []}, "whether hard_edges is left out was True"),
        ({"draws": 10}, "finished result of 30 draws"),
    ],
)
def test_a_changed_run_is_refused(finished, changes, message):
    before = {path: path.read_bytes() for path in finished.glob("*.n*")}
    with pytest.raises(ValueError, match=message):
        run(finished, **changes | {"posterior": normal_mean(**changes.get("posterior", {}))})
    assert before == {path: path.read_bytes() for path in finished.glob("*.n*")}


def test_a_finished_result_is_kept_unless_asked(tmp_path):
    first, result = run(tmp_path), tmp_path / "posterior.nc"
    written = result.stat().st_mtime_ns
    assert_same_draws(run(tmp_path), first)
    assert result.stat().st_mtime_ns == written
    for content in (b"", b"not an archive"):
        (tmp_path / "checkpoint.npz").write_bytes(content)
        with pytest.raises(ValueError, match=r"checkpoint\.npz is damaged"):
            run(tmp_path)
    (tmp_path / "checkpoint.npz").unlink()
    with pytest.raises(FileExistsError, match="finished result"):
        run(tmp_path)
    again = run(tmp_path, key=jax.random.key(1), overwrite=True)
    assert_same_draws(le.io.read_result(result), again)


def test_an_extension_leaves_nothing_that_shows_the_old_draws(tmp_path):
    run(tmp_path)
    shown = [tmp_path / "report.html", tmp_path / "popsummary.h5"]
    for path in shown:
        path.write_text("30 draws")
    run(tmp_path)
    assert all(path.exists() for path in shown)
    run(tmp_path, draws=31)
    assert not any(path.exists() for path in shown)


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_nothing_is_written_through_a_link_in_the_folder(tmp_path, link):
    (folder := tmp_path / "run").mkdir()
    (outside := tmp_path / "thesis.tex").write_text("years of work")
    for name in ("checkpoint.npz", "posterior.nc", "report.html", "popsummary.h5"):
        getattr(folder / f"{name}.partial", link)(outside)
    run(folder)
    for name in ("report.html", "popsummary.h5"):
        getattr(folder / name, link)(outside)
    assert main(["report", str(folder)]) == 0
    main(["export", str(folder)])
    (folder / "run.lock").unlink(missing_ok=True)
    getattr(folder / "run.lock", link)(outside)
    with contextlib.suppress(OSError, RuntimeError):
        run(folder)
    assert outside.read_text() == "years of work"
    assert "<html" in (folder / "report.html").read_text()


def test_two_runs_cannot_share_a_folder(tmp_path):
    with filelock.FileLock(tmp_path / "run.lock"), pytest.raises(RuntimeError, match="Another run"):
        run(tmp_path)


def test_resuming_on_more_devices(tmp_path):
    first = run(tmp_path)["posterior"]["mu"].values
    longer = run(tmp_path, normal_mean(mesh=mesh(3)), draws=35)["posterior"]["mu"].values
    np.testing.assert_array_equal(longer[:, :30], first)
    np.testing.assert_allclose(longer, run(None, draws=35)["posterior"]["mu"], rtol=1e-6)


def test_a_newer_format_is_refused(tmp_path):
    xr.Dataset(attrs={"format_version": 99}).to_netcdf(tmp_path / "new.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match=r"new\.nc has format version 99.*Upgrade"):
        le.io.read_result(tmp_path / "new.nc")
    np.savez(tmp_path / "checkpoint.npz", header=np.frombuffer(b'{"format_version": 99}', np.uint8))
    with pytest.raises(ValueError, match=r"checkpoint\.npz has format version 99.*Upgrade"):
        run(tmp_path)


Y = np.random.default_rng(0).normal(size=200)


def floored(floor, extra_column=False):
    """No draw of this prior comes near the floor, but the posterior lies below 1.5."""

    def model(p, row):
        return jax.scipy.stats.norm.logpdf(row["y"], p["mu"], jax.numpy.maximum(p["s"], floor))

    rows = le.Rows(({"a": Y} if extra_column else {}) | {"y": Y})
    built = le.Likelihood(model, rows, {"mu": 0.0, "s": 1.0})
    return le.Posterior(built, {"mu": Uniform(-50.0, 50.0), "s": Uniform(0.1, 500.0)})


@pytest.mark.parametrize("sampler", [le.SMC(particles=256), le.NUTS(warmup=100)])
@pytest.mark.slow
def test_a_change_that_no_probe_shows_is_refused(sampler, tmp_path, monkeypatch):
    first = run(tmp_path, floored(0.1), sampler=sampler)
    assert_same_draws(run(tmp_path, floored(0.1, extra_column=True), sampler=sampler), first)
    with pytest.raises(ValueError, match="another run: the model has changed"):
        run(tmp_path, floored(1.5), sampler=sampler)
    # Another version would trace the same model differently, so only the values can tell.
    monkeypatch.setattr(identity, "__version__", "99")
    assert_same_draws(run(tmp_path, floored(0.1), sampler=sampler), first)
    monkeypatch.setattr(identity, "__version__", "100")
    with pytest.raises(ValueError, match="has changed where the stored draws lie"):
        run(tmp_path, floored(1.5), sampler=sampler)


def test_a_change_far_from_all_draws_is_refused(finished):
    def capped(p, x):
        return jax.numpy.maximum(location(p, x), -1e9)

    with pytest.raises(ValueError, match="the model has changed"):
        run(finished, normal_mean(model=capped))


def test_terms_too_many_to_store_are_kept_for_some_draws(finished, monkeypatch):
    whole = run(finished)["log_likelihood"]["events"]
    monkeypatch.setattr(pointwise, "_MOST_TERMS", whole.size // 3)
    thinned = run(finished)
    assert thinned["log_likelihood"]["events"].equals(whole.isel(draw=slice(None, None, 3)))
    assert thinned["posterior"].sizes["draw"] == 30
    assert "one draw in 3" in summary.thinning_lines(thinned)[0]
    assert thinned.attrs["precision"] == "float64"


def test_a_run_that_is_broken_while_it_finds_the_curvature(tmp_path):
    rows = le.Rows({"y": np.resize(X, 160), "group": np.arange(160) % 80})
    built = le.Likelihood(lambda p, x: -((x["y"] - p[x["group"]]) ** 2), rows, np.zeros(80))
    posterior, step = le.Posterior(built, Normal(0.0, 2.0)), CurvatureStage.step

    def watched(stage, context):
        if stage.steps == 1:
            os.kill(os.getpid(), signal.SIGINT)
        return step(stage, context)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CurvatureStage, "step", watched)
        run(tmp_path, posterior)
    assert_same_draws(run(tmp_path, posterior), run(None, posterior))


def test_a_large_result_is_written_in_pieces_and_outlives_its_file(tmp_path, monkeypatch):
    whole = run(None)
    for name in ("_store.result.LARGE", "_inference.result.LARGE", "_store.result._IN_A_PIECE"):
        monkeypatch.setattr(f"likelihood_engine.{name}", 100)
    streamed = run(tmp_path)
    assert not any(x.variable._in_memory for x in streamed["log_likelihood"].data_vars.values())
    run(tmp_path, draws=31)
    assert_same_draws(streamed, whole)
    assert le.io.read_result(tmp_path / "posterior.nc")["log_likelihood"].sizes["draw"] == 31


def test_another_processor_may_round_computed_data_differently(tmp_path, monkeypatch):
    first = run(tmp_path)
    rounded = normal_mean(x=np.nextafter(X, np.inf))
    with pytest.raises(ValueError, match="checksum of the sample array"):
        run(tmp_path, rounded, draws=40)

    traces = identity.traces
    elsewhere = {"made_by": {"processor": ["another"]}}
    monkeypatch.setattr(identity, "traces", lambda density: traces(density) | elsewhere)
    with pytest.raises(ValueError, match="checksum of the sample array"):
        run(tmp_path, normal_mean(x=X + 1e-6), draws=40)
    longer = run(tmp_path, rounded, draws=40)["posterior"]["mu"]
    assert longer.shape == (2, 40)
    np.testing.assert_array_equal(longer[:, :30], first["posterior"]["mu"])
